"""Loads an upstream file by path, with stand-ins for what it imports."""
