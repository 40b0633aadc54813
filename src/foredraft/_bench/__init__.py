"""Measures methods and peers on the same prompts."""
