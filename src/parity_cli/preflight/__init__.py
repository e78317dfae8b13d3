"""Holds a run's config, and the files that it names, against a rules file."""
