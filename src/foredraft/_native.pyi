import enum
from collections.abc import Sequence
from typing import Annotated, overload

import numpy
from numpy.typing import NDArray

PAGE_SIZE: int = 32

LAYOUT_VERSION: int = 2

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    f32 = 0

    f16 = 1

    bf16 = 2

    int8 = 3

    int4 = 4

    q4_1 = 5

    q5_0 = 6

    q5_1 = 7

    iq4_nl = 8

    mxfp4 = 9

    q2_k = 10

    q3_k = 11

    q4_k = 12

    q5_k = 13

    q6_k = 14

    iq4_xs = 15

    iq3_xxs = 16

    iq3_s = 17

    iq2_xxs = 18

    iq2_xs = 19

    iq2_s = 20

    iq1_s = 21

    iq1_m = 22

    tq1_0 = 23

    tq2_0 = 24

    @property
    def stored_type(self) -> str:
        """The GGUF tensor type whose rows Matrix.fill reads as this format."""

    @property
    def bits(self) -> int:
        """The size of one weight, without its block's scale and offset."""

    @property
    def is_quantized(self) -> bool: ...
    def can_fill(self, packed: Format) -> bool:
        """
        Whether rows stored in this format can fill a matrix of the format `packed`.
        """

class Activation(enum.Enum):
    silu = 0

    gelu = 1

    sigmoid = 2

    clamped_swiglu = 3

class Sampling:
    def __init__(
        self,
        vocabulary: int,
        seed: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repetition_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        bias: Sequence[tuple[int, float]],
        withheld: Sequence[int],
        withheld_until: int,
    ) -> None: ...

class Device:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def halt(self) -> None: ...
    def top_k(
        self,
        logits: Annotated[
            NDArray[numpy.float32], dict(shape=(None, None), device="cpu", writable=False)
        ],
        requests: Sequence[
            tuple[
                int,
                Sampling,
                int,
                tuple[
                    Annotated[
                        NDArray[numpy.int32],
                        dict(shape=(None,), order="C", device="cpu", writable=False),
                    ],
                    Annotated[
                        NDArray[numpy.int32],
                        dict(shape=(None,), order="C", device="cpu", writable=False),
                    ],
                    Sequence[int],
                ]
                | None,
                Annotated[
                    NDArray[numpy.uint8],
                    dict(shape=(None,), order="C", device="cpu", writable=False),
                ]
                | None,
            ]
        ],
        count: int,
        noisy: bool,
    ) -> list[tuple[list[int], list[float], int]]: ...
    def probabilities(
        self,
        logits: Annotated[
            NDArray[numpy.float32], dict(shape=(None, None), device="cpu", writable=False)
        ],
        request: tuple[
            int,
            Sampling,
            int,
            tuple[
                Annotated[
                    NDArray[numpy.int32],
                    dict(shape=(None,), order="C", device="cpu", writable=False),
                ],
                Annotated[
                    NDArray[numpy.int32],
                    dict(shape=(None,), order="C", device="cpu", writable=False),
                ],
                Sequence[int],
            ]
            | None,
            Annotated[
                NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu", writable=False)
            ]
            | None,
        ],
    ) -> NDArray[numpy.float32]: ...
    def logprobs(
        self,
        logits: Annotated[
            NDArray[numpy.float32], dict(shape=(None, None), device="cpu", writable=False)
        ],
        picks: Sequence[tuple[int, int]],
        count: int,
    ) -> list[tuple[float, list[int], list[float]]]: ...

class Matrix:
    @overload
    def __init__(self, format: Format, outputs: int, inputs: int, count: int = 1) -> None: ...
    @overload
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        count: int,
        packed: Annotated[
            NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
    ) -> None:
        """Reads another matrix's `packed` bytes in place."""

    @property
    def packed(self) -> Annotated[NDArray[numpy.uint8], dict(shape=(None,), writable=False)]: ...
    @staticmethod
    def bytes(format: Format, outputs: int, inputs: int, count: int = 1) -> int: ...
    @property
    def format(self) -> Format: ...
    @property
    def outputs(self) -> int: ...
    @property
    def inputs(self) -> int: ...
    def fill(
        self,
        device: Device,
        first: int,
        stored: Format,
        rows: Annotated[
            NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu", writable=False)
        ],
        codebook: Annotated[
            NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu", writable=False)
        ]
        | None = None,
    ) -> None: ...

class ExpertWeights:
    def __init__(
        self,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        gate_bias: Sequence[float],
        up_bias: Sequence[float],
        down_bias: Sequence[float],
        scales: Sequence[float],
    ) -> None: ...

class SparseOutput:
    def __init__(self, matrix: Matrix, tokens: Sequence[int], vocabulary: int) -> None: ...
    def assign(
        self, device: Device, whole: Matrix, rows: Sequence[int], tokens: Sequence[int]
    ) -> None: ...

class StateFloats:
    def __init__(self, slot: int, log_row: int) -> None: ...
    @property
    def slot(self) -> int: ...
    @property
    def log_row(self) -> int: ...

class ConvolutionShape:
    def __init__(self, channels: int, taps: int) -> None: ...
    @property
    def size(self) -> StateFloats: ...

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, cyclic_heads: bool
    ) -> None: ...
    @property
    def size(self) -> StateFloats: ...

class StateCache:
    def __init__(self, size: StateFloats, slots: int, log_rows: int) -> None: ...

class KvShape:
    def __init__(
        self, kv_heads: int, head_dim: int, window: int | None, is_int8: bool = False
    ) -> None: ...

class KvCache:
    def __init__(self, layers: Sequence[KvShape], pages: int) -> None: ...
    @staticmethod
    def page_bytes(layers: Sequence[KvShape]) -> int: ...
    def move(
        self, device: Device, pages: Sequence[int], moves: Sequence[tuple[int, int]]
    ) -> None: ...

class Program:
    def __init__(self, device: Device) -> None: ...
    def add_buffer(self, width: int) -> int: ...
    def embed(self, table: Matrix, by_position: bool, out: int) -> None: ...
    def given_rows(self, out: int) -> None: ...
    def norm(
        self, x: int, weight: Sequence[float], epsilon: float, subtract_mean: bool, out: int
    ) -> None: ...
    def affine(self, x: int, factor: float, bias: Sequence[float], out: int) -> None: ...
    def add(self, x: int, other: int, out: int) -> None: ...
    def multiply(self, x: int, other: int, out: int) -> None: ...
    def soft_cap(self, x: int, cap: float, out: int) -> None: ...
    def columns(self, x: int, first: int, out: int) -> None: ...
    def position_factors(self, slope: float, period: int, out: int) -> None: ...
    def linear(
        self, x: int, matrices: Sequence[Matrix], residual: int | None, outs: Sequence[int]
    ) -> None: ...
    def rope_cos_sin(self, frequencies: Sequence[float], offset: int, out: int) -> None: ...
    def rotary(self, x: int, cos_sin: int, head_dim: int, out: int) -> None: ...
    def write_kv(self, keys: int, values: int, cache: KvCache, layer: int) -> None: ...
    def attention(
        self,
        queries: int,
        cache: KvCache,
        layer: int,
        scale: float,
        sinks: Sequence[float],
        logit_rows_only: bool,
        is_causal: bool,
        out: int,
    ) -> None: ...
    def use_states(self, cache: StateCache) -> None: ...
    def convolve(
        self,
        x: int,
        shape: ConvolutionShape,
        weight: Sequence[float],
        offset: StateFloats,
        out: int,
    ) -> None: ...
    def delta_rule(
        self,
        queries: int,
        keys: int,
        values: int,
        decays: int,
        betas: int,
        shape: DeltaShape,
        rates: Sequence[float],
        offset: StateFloats,
        out: int,
    ) -> None: ...
    def experts(
        self,
        x: int,
        router_logits: int,
        weights: ExpertWeights,
        activation: Activation,
        top_k: int,
        renormalize: bool,
        out: int,
    ) -> None: ...
    def activate(self, kind: Activation, x: int, up: int | None, out: int) -> None: ...
    def keep_logit_rows(self, x: int, out: int) -> None: ...
    def concat(self, parts: Sequence[int], out: int) -> None: ...
    def block_convolve(self, x: int, weight: Sequence[float], deltas: int, out: int) -> None: ...
    def sparse_linear(
        self,
        x: int,
        table: SparseOutput,
        cluster_scores: int | None,
        top_k: int,
        cap: float | None,
        out: int,
    ) -> None: ...
    def run(
        self,
        segments: Sequence[
            tuple[
                Sequence[int],
                int,
                Sequence[int],
                Sequence[int],
                int,
                Sequence[int],
                tuple[int, int, Sequence[int], Sequence[tuple[int, int]]],
            ]
        ],
        given_rows: Annotated[
            NDArray[numpy.float32],
            dict(shape=(None, None), order="C", device="cpu", writable=False),
        ]
        | None = None,
    ) -> None: ...
    def take(self, buffer: int) -> NDArray[numpy.float32]: ...
