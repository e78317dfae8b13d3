"""`parity vet`: from the settings to the report."""
