"""The debugger in a worker, whose prompts the kernel relays."""
