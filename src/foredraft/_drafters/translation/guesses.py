"""Guesses what a draft model will choose after a token, so that one pass can run both.

A small model's pass costs some thirty times as much as a further row in it. So a few guesses pay,
even though most are wrong: a right one saves the pass that would have run it.
"""

from foredraft._drafters.tree import Node

_GUESSES = 3


class FollowerTable:
    """For each draft token, the model's best choices when it last ran that token."""

    def __init__(self) -> None:
        self._followers: dict[int, list[int]] = {}
        self._last_pass: list[Node] = []

    def with_guesses(self, nodes: list[Node], room: int) -> list[Node]:
        """Adds up to `room` children of the first of a pass's nodes, which is the likeliest."""
        for node in self._last_pass:
            if node.top_k:
                self._followers[node.token] = node.top_k.tokens[:_GUESSES]
        followers = self._followers.get(nodes[0].token, []) if nodes else []
        self._last_pass = nodes + [nodes[0].child(token) for token in followers[:room]]
        return self._last_pass
