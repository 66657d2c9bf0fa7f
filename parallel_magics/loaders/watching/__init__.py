"""Measures every loader in the kernel, and judges whether it slows training down."""
