"""Bayesian layers, and the handlers that reparameterize them."""
