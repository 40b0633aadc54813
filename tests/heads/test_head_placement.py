"""A head runs beside its target, in the draft's format where the device can keep that packed."""

import pytest
from support.gpus import FakeGpus
from support.heads import HEADS

from foredraft import Speculation
from foredraft._runtime.config import resolve_config
from foredraft._types.options import EngineOptions


@pytest.mark.parametrize(
    ("capability", "asked", "expected"),
    [(90, "auto", "int8"), (90, "int4", "int4"), (90, None, None), (75, "int4", None)],
)
def test_a_head_is_quantized_on_a_gpu_with_the_kernels(
    monkeypatch, caplog, tiny_target, tiny_head, capability, asked, expected
):
    FakeGpus(monkeypatch, [8 << 30], [capability])
    options = EngineOptions(draft=str(tiny_head("eagle3")), draft_quantize=asked, dtype="float16")
    config = resolve_config(str(tiny_target(HEADS["eagle3"].target)), Speculation(), options)
    head = config.draft.placement
    assert (head.devices, head.quantize, head.dtype) == (("cuda:0",), expected, "f16")
    assert ("draft_quantize has no effect" in caplog.text) == (capability == 75)
