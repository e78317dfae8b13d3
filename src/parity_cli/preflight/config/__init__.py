"""Reads a config as its trainer would, and applies the launcher's overrides."""
