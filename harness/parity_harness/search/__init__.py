"""Looks for cases on which the sides differ: by drawing them, and by aiming at the thresholds in the code."""
