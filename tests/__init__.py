"""The tests, in a folder for each thing that they need. `unit` and `inprocess` are the fast ones."""
