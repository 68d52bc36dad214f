"""The benchmark protocol, run folders, sweeps and reports."""
