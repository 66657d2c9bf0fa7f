"""`pm.loader`: a loader's batches from workers of our own."""
