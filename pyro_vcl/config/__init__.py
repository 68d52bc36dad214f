"""The one typed configuration, its recipes, and building a learner from it."""
