"""The scheduler, the supervision of workers, jobs, and the maps built on them."""
