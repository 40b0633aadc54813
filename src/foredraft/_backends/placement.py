"""Says where and how a model, or a head beside it, runs."""

from typing import Literal, NamedTuple

from msgspec import Struct

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.limits import CPU_LIMITS, GPU_LIMITS, REFERENCE_GPU_LIMITS, Limits
from foredraft._models.heads.base import HeadConfig
from foredraft._types.options import KvQuantization, Quantization

ComputeDtype = Literal["f32", "f16", "bf16"]


class Placement(Struct, frozen=True):
    backend: Literal["native", "torch"] = "native"
    devices: tuple[str, ...] = ("cpu",)  # One device for each rank.
    quantize: Quantization | None = None  # The torch back end quantizes only with `triton`.
    cuda_graphs: bool = True
    weight_cache: str | None = None  # The folder where the native back end keeps packed weights.
    kv_quantize: KvQuantization | None = None
    # The type that the torch back end computes in. None means that of the stored weights.
    dtype: ComputeDtype | None = None
    triton: bool = False  # Whether the torch back end runs its kernels, or only their reference.

    @property
    def is_cpu(self) -> bool:
        return self.devices[0] == "cpu"

    @property
    def uses_graphs(self) -> bool:
        return self.cuda_graphs and self.devices[0].startswith("cuda")

    @property
    def can_quantize(self) -> bool:
        return self.backend == "native" or self.triton

    @property
    def limits(self) -> Limits:
        if self.is_cpu:
            return CPU_LIMITS
        return GPU_LIMITS if self.triton else REFERENCE_GPU_LIMITS

    def __str__(self) -> str:
        return f"{', '.join(self.devices)} ({self.backend})"


class HeadSpec(NamedTuple):
    checkpoint: Checkpoint
    placement: Placement  # The target's, but for its own `quantize`.

    @property
    def config(self) -> HeadConfig:
        assert isinstance(self.checkpoint.config, HeadConfig)
        return self.checkpoint.config
