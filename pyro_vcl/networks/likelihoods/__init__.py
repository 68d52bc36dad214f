"""How a head's outputs explain the targets. `catalogue.py` gives the shipped ones their names."""
