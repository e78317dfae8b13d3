"""One module for each kind of request. All are the one engine, with different sides."""
