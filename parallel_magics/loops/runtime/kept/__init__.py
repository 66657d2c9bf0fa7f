"""A loop's iterations in a store."""
