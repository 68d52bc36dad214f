"""The exact head: Bayesian linear regression on growing features, with a prior that it tunes."""
