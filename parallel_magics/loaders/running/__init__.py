"""The implementation of `pm.loader`, which fetches a loader's batches in our own workers."""
