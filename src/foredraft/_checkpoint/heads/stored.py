"""What the readers share: a head's stored tensors, and the checks that it fits its target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.heads.token_maps import TokenIds
from foredraft._checkpoint.layouts import TensorLayout
from foredraft._checkpoint.tensors import StoredTensors
from foredraft._models.config import ModelConfig
from foredraft._models.heads.base import HeadConfig
from foredraft._types.errors import ForedraftError

LayerIds = Annotated[list[int], Meta(min_length=1, max_length=64)]


@dataclass
class StoredHead:
    """A reader renames, drops and wraps `tensors` until they are those that its config declares."""

    name: str
    tensors: StoredTensors  # Keyed by the names that `layout` gives.
    layout: TensorLayout
    target: Checkpoint
    is_gguf: bool = False

    def has(self, module: str, layer: int | None = None) -> bool:
        return self.layout.name(module, layer) in self.tensors

    def drop(self, *prefixes: str) -> None:
        self.tensors = {
            name: tensor for name, tensor in self.tensors.items() if not name.startswith(prefixes)
        }

    def misfit(self, problem: str) -> ForedraftError:
        return ForedraftError(f"the head {self.name} does not fit {self.target.name}: {problem}")

    def expect_target(self, vocabulary: int, hidden_size: int) -> None:
        target = self.target.config
        for what, wanted, actual in (
            ("hidden size", hidden_size, target.hidden_size),
            ("vocabulary", vocabulary, target.vocabulary),
        ):
            if wanted != actual:
                raise self.misfit(f"it is for a {what} of {wanted}, and the target's is {actual}")

    def taps(self, layers: Sequence[int]) -> tuple[int, ...]:
        """Checks taps that name the layers which their states enter."""
        count = self.target.config.layers
        if outside := [each for each in layers if not 0 <= each <= count]:
            raise self.misfit(
                f"it taps the hidden state after {outside[0]} layers, and the target has {count}"
            )
        return tuple(layers)

    def common_fields(self, own: ModelConfig, target_hidden_size: int) -> dict[str, Any]:
        """The fields of any HeadConfig, given the head's own settings parsed as a model's."""
        self.expect_target(own.vocabulary, target_hidden_size)
        return {
            "vocabulary": own.vocabulary,
            "hidden_size": own.hidden_size,
            "max_context": self.target.config.max_context,
            "layer_configs": own.layer_configs,
            "final_norm": own.final_norm,
            "target_hidden_size": target_hidden_size,
        }

    def table_fields(self, hidden_size: int) -> dict[str, Any]:
        """The fields that say which tables are the head's own, and which are the target's."""
        target = self.target.config
        for table in ("embedding", "output"):
            if hidden_size != target.hidden_size and not self.has(table):
                raise self.misfit(
                    f"it has no {table} table, and cannot use the target's, whose hidden size is "
                    f"{target.hidden_size} and not {hidden_size}"
                )
        return {
            "has_embedding": self.has("embedding"),
            "target_output": None if self.has("output") else target.output_table,
            "mapped_vocabulary": self._map_vocabulary(),
        }

    def checkpoint(self, config: HeadConfig) -> Checkpoint:
        tensors = self.layout.match(config, self.tensors, self.name)
        return replace(
            self.target, name=self.name, is_gguf=self.is_gguf, config=config, tensors=tensors
        )

    def _map_vocabulary(self) -> int | None:
        self.drop("t2d")  # It only marks the mapped tokens, for training.
        vocabulary, table = self.target.config.vocabulary, self.tensors.pop("d2t", None)
        if table is None or table.shape == (vocabulary,):
            return None
        if not self.has("output"):
            raise ForedraftError(f"{self.name} has d2t, but lacks {self.layout.name('output')}")
        where = f"d2t of {self.name}"
        ids = TokenIds.checked(table, vocabulary, where, are_offsets=not self.is_gguf)
        self.tensors["d2t"] = ids
        return ids.shape[0]
