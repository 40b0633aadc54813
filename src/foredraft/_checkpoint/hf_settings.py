"""Validated access to the settings in a config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from foredraft._models.experts import ExpertsConfig
from foredraft._models.layer_ops import NormConfig
from foredraft._models.rope import PositiveFloat
from foredraft._types.errors import ForedraftError
from foredraft._types.validation import checked

ConfigDict = dict[str, Any]

# The bounds keep a damaged config from overflowing the kernels' indices or taking long to refuse.
_Dimension = Annotated[int, Meta(ge=1, le=2**24)]
_LayerCount = Annotated[int, Meta(ge=1, le=1024)]
_TapCount = Annotated[int, Meta(ge=2, le=16)]


def unsupported(origin: str, name: str, value: Any) -> ForedraftError:
    return ForedraftError(f"{origin} sets {name} to {value!r:.200}, which is not supported")


@dataclass(frozen=True)
class HfSettings:
    """Settings are asked for by Llama's names. An error names the setting and its file."""

    values: ConfigDict  # The file's settings, over the family's defaults.
    aliases: Mapping[str, str]  # The family's own names, where they differ from Llama's.
    origin: str

    def get(self, name: str, annotation: Any, default: Any = None) -> Any:
        """Returns the setting, or `default` if it is absent or null. Either must fit the type."""
        name = self.aliases.get(name, name)
        value = default if self.values.get(name) is None else self.values[name]
        return checked(f"{name} in {self.origin}", value, annotation)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.get(name, bool, default))

    def dimension(self, name: str, default: int | None = None) -> int:
        return int(self.get(name, _Dimension, default))

    def factor(self, name: str, default: float | None = None) -> float:
        return float(self.get(name, PositiveFloat, default))

    def taps(self, name: str) -> int:
        return int(self.get(name, _TapCount))

    def multiple(self, name: str, *, of: str) -> int:
        """Returns a dimension that another must divide. An absent divisor equals the dimension."""
        value = self.dimension(name)
        if value % (divisor := self.dimension(of, value)):
            raise self.error(f"{name} ({value}) is not a multiple of {of} ({divisor})")
        return value

    def experts(self, size_name: str) -> ExpertsConfig:
        """`size_name` is the setting that gives one expert's intermediate size."""
        has_local = self.values.get("num_local_experts") is not None  # transformers reads either.
        count = self.dimension("num_local_experts" if has_local else "num_experts")
        top_k = self.get("num_experts_per_tok", Annotated[int, Meta(ge=1, le=count)])
        return ExpertsConfig(count, top_k, self.dimension(size_name))

    def refuse_others(self, supported: Mapping[str, list[Any]]) -> None:
        """Each of these settings must be absent, null or one of the listed values."""
        for name, values in supported.items():
            if (value := self.values.get(name)) not in [None, *values]:
                raise unsupported(self.origin, name, value)

    def overridden(self, values: ConfigDict) -> "HfSettings":
        return replace(self, values=self.values | values)

    def error(self, problem: str) -> ForedraftError:
        return ForedraftError(f"in {self.origin}, {problem}")

    @property
    def layer_types(self) -> list[str]:
        """parse_config validates these, or fills them in, before it builds any layer."""
        types: list[str] = self.values["layer_types"]
        return types

    @property
    def rms_norm(self) -> NormConfig:
        return NormConfig(self.factor("rms_norm_eps", 1e-6))

    @property
    def layers(self) -> int:
        return int(self.get("num_hidden_layers", _LayerCount))

    @property
    def hidden_size(self) -> int:
        return self.dimension("hidden_size")

    @property
    def heads(self) -> int:
        return self.dimension("num_attention_heads")

    @property
    def head_dim(self) -> int:
        return self.dimension("head_dim", self.hidden_size // self.heads)
