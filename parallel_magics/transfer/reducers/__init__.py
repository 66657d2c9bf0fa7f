"""Reducers, which say how each kind of object is pickled. `transfer/handlers.py` chooses the one for a class."""
