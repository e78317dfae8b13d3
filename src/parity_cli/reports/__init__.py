"""One `Report` for every command, and its renderings."""
