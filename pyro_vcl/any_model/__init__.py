"""`Continual`: the VCL recursion on any Pyro model."""
