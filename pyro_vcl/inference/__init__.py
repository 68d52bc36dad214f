"""The Pyro model, its priors and guides, and the projection that fits them."""
