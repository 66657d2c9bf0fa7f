"""The backend for I/O-bound items, which run in threads of the kernel or in tasks on its event loop."""
