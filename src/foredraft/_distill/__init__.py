"""Fits a draft model to a target's answers."""
