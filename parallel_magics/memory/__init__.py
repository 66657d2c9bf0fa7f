"""The implementation of `%memory`, which finds what holds tensors and large arrays."""
