"""Reading a job's items, packing them, and pacing them."""
