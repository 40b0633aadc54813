"""Rotary position embeddings, and the scalings that extend them to a longer context."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from foredraft._types.options import Size

PositiveFloat = Annotated[float, Meta(ge=1e-30, le=1e30)]
RopeFraction = Annotated[float, Meta(gt=0, le=1)]
RopeTheta = Annotated[float, Meta(gt=1, le=1e30)]
# Radians for each position, one number for each pair of a head's dimensions.
RopeFrequencies = tuple[float, ...]

_Frequencies = NDArray[np.float64]
_Weight = Annotated[float, Meta(ge=0, le=1e30)]


class RopeScaling(Struct, frozen=True, forbid_unknown_fields=True, tag_field="rope_type"):
    """Divides each frequency by a fixed number. The fields have transformers' names.

    Scalings that depend on the text's length (dynamic, longrope) are not supported, because cached
    keys would then depend on how the text was cut into passes.
    """

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        return np.ones_like(frequencies)

    @property
    def amplitude(self) -> float:
        """What queries and keys are each multiplied by."""
        return 1.0

    @property
    def context(self) -> int:
        """The context length that the scaling is meant to reach, or 0 if it names none."""
        return 0


class NoScaling(RopeScaling, frozen=True, tag="default"):
    pass


class LinearScaling(RopeScaling, frozen=True, tag="linear"):
    factor: PositiveFloat

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        return np.full_like(frequencies, self.factor)


class Llama3Scaling(RopeScaling, frozen=True, tag="llama3"):
    """Scales only the frequencies that make few turns within the original context."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: Size

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        turns = frequencies * self.original_max_position_embeddings / math.tau
        return _blend(self.factor, 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor))


class YarnScaling(RopeScaling, frozen=True, tag="yarn"):
    """YaRN (Peng et al., 2023) scales the low frequencies, and also sharpens the attention."""

    factor: PositiveFloat
    original_max_position_embeddings: Size
    attention_factor: PositiveFloat | None = None
    mscale: _Weight = 0
    mscale_all_dim: _Weight = 0
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        pairs, turns = len(frequencies), self.original_max_position_embeddings / math.tau
        low, high = (pairs * math.log(turns / b, theta) for b in (self.beta_fast, self.beta_slow))
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        indices = np.arange(pairs, dtype=np.float64)
        return _blend(self.factor, _ramp(indices, max(low, 0), min(high, 2 * pairs - 1)))

    @property
    def amplitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:  # transformers ignores either without the other.
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth

    @property
    def context(self) -> int:
        return int(min(self.factor * self.original_max_position_embeddings, 2**31 - 1))


class ProportionalScaling(RopeScaling, frozen=True, tag="proportional"):
    """Keeps the highest of the whole head's frequencies, and makes the others zero."""

    partial_rotary_factor: RopeFraction = 1
    factor: PositiveFloat = 1

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        turning = int(self.partial_rotary_factor * len(frequencies))
        return np.where(np.arange(len(frequencies)) < turning, self.factor, np.inf)


class ListedScaling(RopeScaling, frozen=True):
    """GGUF stores Llama 3's divisors, and not the settings that give them."""

    values: tuple[float, ...]

    def divisors(self, frequencies: _Frequencies, theta: float) -> _Frequencies:
        return np.array(self.values)


# The scalings that config.json can name.
ConfigScaling = NoScaling | LinearScaling | Llama3Scaling | YarnScaling | ProportionalScaling


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: RopeScaling
    fraction: float = 1  # Rope treats this first part of a head as if it were the whole head.

    def rotated_dims(self, head_dim: int) -> int:
        return int(head_dim * self.fraction)

    def frequencies(self, head_dim: int) -> RopeFrequencies:
        dims = self.rotated_dims(head_dim)
        plain = self.theta ** -(np.arange(0, dims, 2) / dims)
        return tuple((plain / self.scaling.divisors(plain, self.theta)).tolist())


def _ramp(values: _Frequencies, low: float, high: float) -> _Frequencies:
    """Rises linearly from 0 at `low` to 1 at `high`, and is constant outside them."""
    return np.clip((values - low) / (high - low or 1e-3), 0, 1)


def _blend(factor: float, share: _Frequencies) -> _Frequencies:
    """Returns the divisors that turn a frequency f into share * f / factor + (1 - share) * f."""
    return 1 / (share / factor + 1 - share)
