"""The worker's life: start-up, running chunks, capturing output and random numbers."""
