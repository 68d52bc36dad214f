"""Frozen pretrained networks, which turn a text or an image into a vector."""
