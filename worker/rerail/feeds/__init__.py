"""Turning whatever `fit` is given into this worker's share of each batch, from a position that can be saved."""
