"""`VCL`: the recursion on a multi-head Bayesian network. Start reading at `recursion.py`."""
