"""The two sides of a comparison. `base`, `forked` and `recorded` run in the command; the rest in a side's process."""
