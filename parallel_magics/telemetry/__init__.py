"""The state that each process publishes, and the snapshots and findings that the monitor makes from it."""
