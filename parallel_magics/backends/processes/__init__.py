"""The backend that runs items in a pool's worker processes, on this machine or on a cluster."""
