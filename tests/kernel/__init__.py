"""Real Jupyter kernels."""
