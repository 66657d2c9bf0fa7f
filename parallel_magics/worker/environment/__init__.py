"""How a worker follows the kernel: settings, imports, patches and random numbers."""
