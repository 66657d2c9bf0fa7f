"""Sends objects between processes, with their definitions, identity, handles, shared memory and later changes."""
