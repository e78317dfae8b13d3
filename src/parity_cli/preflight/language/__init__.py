"""The expressions of a rules file: a small part of Python, with strict types."""
