"""The most that one request may ask of the server."""

BODY_BYTES = 4 << 20
BODY_SECONDS = 60
NESTING = 64
CHOICES = 64  # Prompts times n.
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOKEN_LIST = 1024  # Of logit_bias and stop_token_ids, which every sampled row pays for.
TOP_LOGPROBS = 20
MESSAGES = 4096
TOOLS = 128
SCHEMA_BYTES = 128 << 10  # The schema, the regex and the tools together.
