"""Transforms that change the rewards of sampled batches."""
