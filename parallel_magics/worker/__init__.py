"""The code that runs in the launcher and in workers: start-up, running chunks, output and random numbers."""
