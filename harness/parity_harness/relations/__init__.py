"""A relation is a second call, and what must hold between it and the first."""
