"""Pure code: no process is started."""
