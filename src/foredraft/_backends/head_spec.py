"""A head, as a back end is asked to load it beside its target."""

from typing import NamedTuple

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._models.heads.base import HeadConfig
from foredraft._types.options import Quantization


class HeadSpec(NamedTuple):
    checkpoint: Checkpoint
    quantize: Quantization | None = None

    @property
    def config(self) -> HeadConfig:
        assert isinstance(self.checkpoint.config, HeadConfig)
        return self.checkpoint.config
