"""`%memory`: what holds tensors and large arrays."""
