"""Benchmark tasks, and the files they come from."""
