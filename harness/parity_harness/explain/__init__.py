"""Turns failing cases into findings: the smallest case, and what the difference is consistent with."""
