"""Posteriors, and the projection that updates them, for any Pyro model."""
