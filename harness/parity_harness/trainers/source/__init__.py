"""Reads from a trainer's source which code a loss runs, and which options that code takes. None of it is run."""
