"""The IPython extension: the magics, the hooks around each cell, and the inline monitor."""
