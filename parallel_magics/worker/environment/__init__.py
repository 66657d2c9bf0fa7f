"""Makes a worker match the kernel's settings, imports and patches, and seeds its random generators."""
