"""`pm.diagnose`."""
