"""Results on disk. What these modules write and digest is a stored format, which `docs/store.md` fixes."""
