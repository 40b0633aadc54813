"""The formats in which matrices stay packed on a device. This module does not import PyTorch.

Every format gives a weight as `scale * (level - zero) + offset`. Each weight has a code, which is
its level or an index into a table of levels. Each group of consecutive inputs has a scale, and in
some formats an offset. In GGUF's K types those two are small integers, which a pair of float16
factors for each 256 inputs multiplies.

Each kind of field is stored in a plane of its own: int32 words in the shape [steps, rows, words].
A step is 128 inputs, or 256 for the factors, so what a kernel reads in one step is contiguous. Of a
row's fields in one step, field i is in word `i % words`, at the bit `i // words * bits`. That puts
neighbouring inputs in neighbouring words, which is how a tensor core's threads hold them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from foredraft._backends.placement import Placement
from foredraft._checkpoint import encodings
from foredraft._checkpoint.checkpoint import Checkpoint

STEP = 128
FACTOR_STEP = 256
CHUNK_WEIGHTS = 1 << 22  # How many weights PyTorch packs or unpacks at a time.

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


class PlaneShape(NamedTuple):
    bits: int  # Of one field. A format that lacks the plane has 0.
    fields: int  # For one row in one step.
    step: int = STEP

    @property
    def words(self) -> int:
        return self.bits * self.fields // 32


@dataclass(frozen=True)
class PackedFormat:
    name: str
    low_bits: int
    high_bits: int = 0  # A code of 3, 5 or 6 bits is split, so that its parts fill whole words.
    zero: int = 0
    levels: tuple[float, ...] = ()
    group: int = 32
    scale_bits: int = 16  # Scales and offsets of 16 bits are float16.
    scale_zero: int = 0  # What is subtracted from an integer scale.
    has_offsets: bool = False
    has_factors: bool = False
    is_mxfp4: bool = False  # Its scale is a float32's exponent, and its code a float of four bits.

    @property
    def planes(self) -> tuple[PlaneShape, ...]:
        """The codes' low bits, their high bits, the scales, the offsets and the factors."""
        return (
            PlaneShape(self.low_bits, STEP),
            PlaneShape(self.high_bits, STEP),
            PlaneShape(self.scale_bits, STEP // self.group),
            PlaneShape(self.scale_bits * self.has_offsets, STEP // self.group),
            PlaneShape(16 * self.has_factors, 2, FACTOR_STEP),
        )

    def stored_inputs(self, inputs: range) -> range:
        """Widens a shard's inputs to whole blocks, so that sharding changes no weight."""
        block = FACTOR_STEP if self.has_factors else self.group
        start = inputs.start - inputs.start % block
        return range(start, inputs.stop + (start - inputs.stop) % max(block, STEP))

    def row_bytes(self, inputs: range) -> int:
        count = len(self.stored_inputs(inputs))
        return sum(count // plane.step * plane.words * 4 for plane in self.planes)


INT8 = PackedFormat("int8", 8, zero=128)
INT4 = PackedFormat("int4", 4, zero=8)

# The stored types that are kept exactly. Any other quantized type is converted to int8.
KEPT_FORMATS = {"q8_0": INT8, "q4_0": INT4} | {
    each.name: each
    for each in (
        PackedFormat("q4_1", 4, has_offsets=True),
        PackedFormat("q5_0", 4, 1, zero=16),
        PackedFormat("q5_1", 4, 1, has_offsets=True),
        PackedFormat("q2_k", 2, group=16, scale_bits=4, has_offsets=True, has_factors=True),
        PackedFormat("q3_k", 2, 1, 4, group=16, scale_bits=8, scale_zero=32, has_factors=True),
        PackedFormat("q4_k", 4, scale_bits=8, has_offsets=True, has_factors=True),
        PackedFormat("q5_k", 4, 1, scale_bits=8, has_offsets=True, has_factors=True),
        PackedFormat("q6_k", 4, 2, 32, group=16, scale_bits=8, scale_zero=128, has_factors=True),
        PackedFormat("iq4_nl", 4, levels=_IQ4_LEVELS),
        PackedFormat(
            "iq4_xs", 4, levels=_IQ4_LEVELS, scale_bits=8, scale_zero=32, has_factors=True
        ),
        PackedFormat("mxfp4", 4, levels=_FP4_LEVELS, scale_bits=8, is_mxfp4=True),
    )
}


def packed_format(checkpoint: Checkpoint, name: str, placement: Placement) -> PackedFormat | None:
    """Returns None for a tensor that is loaded as plain floats.

    As in the native back end, quantizing leaves a tensor as it is if it already has no more bits
    than were asked for.
    """
    spec, stored = checkpoint.config.tensors[name], checkpoint.tensors[name].dtype
    is_clustered = len(spec.shape) > 2 and not spec.top_k  # No kernel reads such a table.
    if not placement.triton or not spec.is_matrix or spec.narrowest == "float" or is_clustered:
        return None
    kept = None if stored in encodings.PLAIN_BYTES else KEPT_FORMATS.get(stored, INT8)
    if placement.quantize is None:
        return kept
    wanted = INT8 if "int8" in (spec.narrowest, placement.quantize) else INT4
    if kept and min(kept.low_bits + kept.high_bits, encodings.bits(stored)) <= wanted.low_bits:
        return kept
    return wanted
