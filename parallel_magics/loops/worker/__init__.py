"""The part of a loop that runs in a worker."""
