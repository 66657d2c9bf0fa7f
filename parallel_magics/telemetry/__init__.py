"""What each process says of itself, and what an observer makes of it."""
