"""Ways to update a network's posterior. `catalogue.py` gives them their names."""
