"""The implementations for Windows. The same names are documented in `posix/`."""
