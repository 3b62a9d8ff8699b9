"""Fitting a user's and TorchRL's networks to our algorithms, and ours to TorchRL's losses."""
