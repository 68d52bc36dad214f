"""`Continual`: continual learning for any Pyro model. `update.py` shows one batch end to end."""
