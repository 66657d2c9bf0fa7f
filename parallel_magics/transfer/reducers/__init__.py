"""How each kind of object crosses. `registry` chooses the reducer for a class."""
