"""Speculative speculative decoding (Kumar, Dao and May, arXiv 2603.03251)."""
