"""Anthropic's Messages API, as an adapter over chat completions."""
