"""The backend whose items run in a pool's worker processes, on this machine or on a cluster."""
