"""What a job shows: its progress, its items' output, and its status in the monitor."""
