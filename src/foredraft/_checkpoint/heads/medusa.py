"""Reads Medusa, from a file of its own or from a whole model's tensors."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import hf_files
from foredraft._checkpoint.heads.stored import StoredHead
from foredraft._checkpoint.hf_settings import HfSettings
from foredraft._checkpoint.layouts import MEDUSA_PREFIX, TensorLayout
from foredraft._checkpoint.tensors import StoredTensors
from foredraft._models.heads.medusa import MedusaConfig

FILENAMES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
_MOST = 64


def read(source: CheckpointFiles, target: Checkpoint) -> Checkpoint:
    settings = hf_files.read_settings(source)
    tensors = hf_files.read_tensors(source, settings, *FILENAMES)
    return _build(source.name, _prefixed(tensors) or tensors, settings, target)


def read_built_in(source: CheckpointFiles, target: Checkpoint) -> Checkpoint | None:
    if any(map(source.has, FILENAMES)):
        return read(source, target)
    settings = hf_files.read_settings(source)
    tensors = _prefixed(hf_files.read_tensors(source, settings))
    return _build(source.name, tensors, settings, target) if tensors else None


def _prefixed(tensors: StoredTensors) -> StoredTensors:
    return {
        name.removeprefix(MEDUSA_PREFIX): tensor
        for name, tensor in tensors.items()
        if name.startswith(MEDUSA_PREFIX)
    }


def _build(
    name: str, tensors: StoredTensors, settings: HfSettings, target: Checkpoint
) -> Checkpoint:
    branches = settings.get("medusa_num_heads", Annotated[int, Meta(ge=1, le=_MOST)])
    blocks = settings.get("medusa_num_layers", Annotated[int, Meta(ge=0, le=_MOST)], 1)
    modules = {f"linear_{block}": f"{block}.linear" for block in range(blocks)}
    layout = TensorLayout("{}.", modules | {"output": str(blocks)})
    head = StoredHead(name, tensors, layout, target)
    # A file may hold more branches than its config uses. Medusa's own code ignores them too.
    head.drop(*(f"{branch}." for branch in range(branches, _MOST)))
    if (table := tensors.get(layout.name("output", 0))) and len(table.shape) == 2:
        head.expect_target(*table.shape)
    model = target.config
    fields = head.common_fields(replace(model, layer_configs=()), model.hidden_size)
    return head.checkpoint(MedusaConfig(**fields, branches=branches, blocks=blocks))
