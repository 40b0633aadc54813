"""Checkpoints, and the transformer that they describe."""
