"""Columns and labels, turned into a learner's inputs and targets."""
