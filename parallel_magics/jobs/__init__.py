"""The life cycle of a job: its states, its ledger, its failures, and how it is resumed."""
