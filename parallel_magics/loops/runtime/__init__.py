"""The part of a loop that runs in the kernel: the cell, playback, the guards and resuming."""
