"""One job's life: its states, its ledger, its failures, and how it is resumed."""
