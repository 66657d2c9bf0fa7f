"""Windows. `posix/` documents the names."""
