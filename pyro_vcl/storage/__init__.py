"""Model files: their container, and the guard of their writers."""
