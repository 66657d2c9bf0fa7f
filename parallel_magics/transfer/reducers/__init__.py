"""How each kind of object crosses. The table in `transfer/handlers.py` chooses the reducer for a class."""
