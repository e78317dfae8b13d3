"""Runs one side of a comparison, upstream or the adapter, and observes what it does."""
