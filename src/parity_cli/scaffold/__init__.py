"""The files that `parity init` writes into a user's project."""
