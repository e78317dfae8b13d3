"""The composer loss."""
