"""Objects between processes: definitions, identity, handles, shared memory and changes."""
