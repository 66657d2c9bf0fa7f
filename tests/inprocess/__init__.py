"""An IPython shell in the tests' own process, with real workers. No kernel, and no torch."""
