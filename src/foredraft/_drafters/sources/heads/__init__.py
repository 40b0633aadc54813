"""The sources that draft with a head, from the target's features."""
