"""Jobs that a thread of ours drives, for `Pool`, `Executor` and joblib."""
