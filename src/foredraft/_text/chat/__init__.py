"""Turns a conversation into a prompt, in the way that the model's chat template expects."""
