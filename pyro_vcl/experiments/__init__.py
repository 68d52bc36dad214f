"""Configuration, runs, sweeps and reports."""
