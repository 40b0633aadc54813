"""How much work one pass should take on, which depends on the hardware that runs it."""

from typing import NamedTuple

from foredraft._core.records import PREFILL_ROWS


class Limits(NamedTuple):
    prefill_rows: int  # A longer prefill chunk is no faster, and delays new requests.


CPU_LIMITS = Limits(PREFILL_ROWS)
GPU_LIMITS = Limits(2048)
