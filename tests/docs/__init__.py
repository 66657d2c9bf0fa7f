"""The manual's examples and the tutorials."""
