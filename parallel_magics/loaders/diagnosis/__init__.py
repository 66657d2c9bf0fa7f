"""The implementation of `pm.diagnose`, which measures a loader and checks its samples."""
