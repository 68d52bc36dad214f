"""The multi-head network as a Pyro model: its trunk, its priors and its predictions."""
