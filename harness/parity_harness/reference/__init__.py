"""Gives upstream's observation of a case: from live code, or from a recording of it."""
