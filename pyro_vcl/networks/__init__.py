"""The multi-head network as a Pyro model: its layers, priors, likelihoods and predictions."""
