"""The two learners behind a table model: the exact head, and the Bayesian network."""
