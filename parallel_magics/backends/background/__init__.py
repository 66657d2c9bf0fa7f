"""Jobs that a background thread drives, for `Pool`, `Executor` and joblib."""
