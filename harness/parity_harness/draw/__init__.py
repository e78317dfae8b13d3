"""Draws inputs that cover all that upstream accepts, the same on every run."""
