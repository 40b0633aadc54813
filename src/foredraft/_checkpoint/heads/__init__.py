"""Reads draft heads. Each becomes a Checkpoint whose config is a HeadConfig for one target."""

from foredraft._checkpoint.heads.reading import built_in_head, is_head, read_head

__all__ = ["built_in_head", "is_head", "read_head"]
