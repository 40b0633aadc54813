"""Limits on what a client may send, and on how long it may keep the server waiting."""

HEADER_BYTES = 32 << 10
BODY_BYTES = 4 << 20
NESTING = 64
# Parsing is one call that holds the GIL, and these two keep it to tens of milliseconds.
JSON_VALUES = 1 << 20
JSON_OBJECTS = 1 << 17  # Objects, arrays and strings, which cost far more than numbers.
CHOICES = 64  # The number of prompts times n.
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOKEN_LIST = 1024  # Entries in logit_bias or stop_token_ids. Each slows every sampling step.
TOP_LOGPROBS = 20
DETOKENIZED = 1 << 18  # The tokens in one request to /detokenize.
MESSAGES = 4096
TOOLS = 128
SCHEMA_BYTES = 128 << 10  # The schema, the regex and the tools together.
TEMPLATE_OPTION_BYTES = 4 << 20  # The size of chat_template_kwargs times the number of messages.
UNSENT_PIECES = 1 << 14  # How far a stream's client may fall behind the engine.
CONNECTIONS = 1024

HEADER_SECONDS = 10
BODY_SECONDS = 60
SEND_SECONDS = 60  # How long a response may wait for its client to read, in all.
# Most clients drop an idle connection sooner than this, and so do not reuse one that is closing.
KEEP_ALIVE_SECONDS = 75
