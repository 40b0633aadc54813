"""Translates text and probabilities between a target and a draft model with another tokenizer."""
