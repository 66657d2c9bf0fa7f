"""The public functions, such as `map` and `imap`, and the consumers that take their results."""
