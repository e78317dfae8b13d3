"""Decides each case, and keeps the score. It uses numpy alone, in a process that no side can reach."""
