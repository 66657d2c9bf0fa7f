"""Worker processes, and the scheduler that gives them chunks. It knows nothing of jobs."""
