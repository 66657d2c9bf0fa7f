"""The backend for items that wait: threads of the kernel, or tasks on its event loop."""
