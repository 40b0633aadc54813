"""Packs all that the sampler's kernels need to know of the requests into one array.

The array begins with a record of 64-bit fields for each request. Lists of 32-bit words follow, and
a record names each of its lists by two fields: the index of its first word, and its size. The rows
of a sequence share their lists, apart from the path and the grammar's mask.
"""

import math
import struct
from array import array
from collections.abc import Sequence

import numpy as np
import triton.language as tl
from numpy.typing import NDArray

from foredraft._backends.torch.noise import noise_key
from foredraft._backends.torch.sampler import MIN_TEMPERATURE
from foredraft._core.history import History
from foredraft._core.records import SampleRequest, Sampling

# These fields are integers.
ROW = tl.constexpr(0)
NOISE_KEY = tl.constexpr(1)
HISTORY = tl.constexpr(2)  # Tokens, and then their counts. Its start is 0 if there is no history.
PATH = tl.constexpr(4)
ALLOWED = tl.constexpr(6)  # A bit for each token. Its start is 0 if there is no grammar.
WITHHELD = tl.constexpr(8)
BIAS = tl.constexpr(10)  # Tokens, and then their biases as float32.
VOCABULARY = tl.constexpr(12)
TOP_K = tl.constexpr(13)  # 0 keeps every token.
HAS_NOISE = tl.constexpr(14)
# These are float64.
TEMPERATURE = tl.constexpr(15)
INVERSE_TEMPERATURE = tl.constexpr(16)
TOP_P = tl.constexpr(17)
MIN_P_DISTANCE = tl.constexpr(18)  # Min-p keeps the logits that are this close to the maximum.
REPETITION_PENALTY = tl.constexpr(19)
PRESENCE_PENALTY = tl.constexpr(20)
FREQUENCY_PENALTY = tl.constexpr(21)
# These are integers that the kernels write. Uploading them as zeros saves a launch to clear them.
FINISHED = tl.constexpr(22)  # How many of the row's programs have finished, over all launches.
MAXIMUM = tl.constexpr(23)
MAXIMUM_NOT_WITHHELD = tl.constexpr(24)
TOTAL_MASS = tl.constexpr(25)
CUTOFF_BIN = tl.constexpr(26)
MISSING_MASS = tl.constexpr(27)  # What top-p needs beyond the mass of the bins before that one.
CANDIDATES = tl.constexpr(28)
CUTOFF = tl.constexpr(29)  # Top-k and top-p keep the tokens whose keys are at least this.
FIELDS = tl.constexpr(30)

_ROW_FIELDS, _SAMPLING_FIELDS = struct.Struct("10q"), struct.Struct("5q7d")
_RECORD_BYTES = 8 * FIELDS.value
_NO_LIST = (0, 0)


class SamplerInputs:
    def __init__(self, requests: Sequence[SampleRequest], width: int) -> None:
        """`width` is the number of logits in a row."""
        self.needs_cutoffs = False  # Whether any request has top-k or top-p.
        self._width = width
        self._bytes = bytearray(len(requests) * _RECORD_BYTES)
        # These are keyed by identity, since hashing would read every token.
        self._histories: dict[int, tuple[int, int]] = {}
        self._samplings: dict[int, tuple[bytes, tuple[int, int]]] = {}
        for index, request in enumerate(requests):
            record = self._record(request)
            self._bytes[index * _RECORD_BYTES : index * _RECORD_BYTES + len(record)] = record
        self._bytes += bytes(-len(self._bytes) % 8)
        self.packed: NDArray[np.int64] = np.frombuffer(self._bytes, np.int64)

    def _record(self, request: SampleRequest) -> bytes:
        row, sampling, position, history, allowed = request
        if id(sampling) not in self._samplings:
            withheld = self._add_list(array("i", sampling.withheld))
            self._samplings[id(sampling)] = self._sampling_fields(sampling), withheld
        sampling_fields, withheld = self._samplings[id(sampling)]
        row_fields = _ROW_FIELDS.pack(
            row,
            noise_key(sampling.seed, position) if sampling.temperature else 0,
            *(_NO_LIST if history is None else self._add_history(history)),
            *(_NO_LIST if history is None else self._add_list(array("i", history.path))),
            *(_NO_LIST if allowed is None else self._add_bits(allowed.tobytes())),
            *(withheld if position < sampling.withheld_until else _NO_LIST),
        )
        return row_fields + sampling_fields

    def _sampling_fields(self, sampling: Sampling) -> bytes:
        vocabulary, has_noise = min(sampling.vocabulary, self._width), sampling.temperature > 0
        temperature = max(sampling.temperature, MIN_TEMPERATURE)
        top_k = sampling.top_k if has_noise and sampling.top_k < vocabulary else 0
        top_p, min_p = (sampling.top_p, sampling.min_p) if has_noise else (1, 0)
        self.needs_cutoffs |= top_k > 0 or top_p < 1
        bias = dict(sampling.bias)
        return _SAMPLING_FIELDS.pack(
            *self._add_list(array("i", bias), array("f", bias.values())),
            vocabulary,
            top_k,
            has_noise,
            temperature,
            1 / temperature,
            top_p,
            -temperature * math.log(min_p) if min_p else math.inf,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )

    def _add_history(self, history: History) -> tuple[int, int]:
        if id(history.counts) not in self._histories:
            self._histories[id(history.counts)] = self._add_list(history.tokens, history.counts)
        return self._histories[id(history.counts)]

    def _add_bits(self, bits: bytes) -> tuple[int, int]:
        return self._add_list(array("i", bits + bytes(-len(bits) % 4)))

    def _add_list(
        self, words: "array[int]", values: "array[int] | array[float] | bytes" = b""
    ) -> tuple[int, int]:
        start = len(self._bytes) // 4
        self._bytes += words
        self._bytes += values
        return start, len(words)
