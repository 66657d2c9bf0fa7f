"""The public functions. Each makes a job, and takes its results."""
