"""Keeps results on disk. What these modules write and digest is a fixed format, which `docs/store.md` defines."""
