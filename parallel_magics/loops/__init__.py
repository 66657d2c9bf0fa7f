"""A cell's syntax becomes a plan; the workers' results are applied in order."""
