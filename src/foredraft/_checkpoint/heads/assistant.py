"""Reads Gemma 4's assistant."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.family import Family
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import hf_files
from foredraft._checkpoint.heads.stored import StoredHead
from foredraft._checkpoint.heads.token_maps import ReorderedRows, TokenIds
from foredraft._checkpoint.hf_config import parse_family
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.publishers import gemma
from foredraft._checkpoint.tensors import TensorView
from foredraft._models.attention import AttentionConfig
from foredraft._models.cache_shapes import KvShape
from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.heads.assistant import AssistantConfig
from foredraft._types.errors import ForedraftError

_ORDERING = "masked_embedding.token_ordering"
_LAYOUT = hf_files.head_layout(
    {
        "pre_projection": "pre_projection",
        "post_projection": "post_projection",
        "centroids": "masked_embedding.centroids",
    },
    {"output_tokens": _ORDERING},
    gemma.GEMMA4.layout,
)


def read(source: CheckpointFiles, target: Checkpoint) -> Checkpoint:
    settings = hf_files.read_settings(source)
    is_unified = settings.values["model_type"] == "gemma4_unified_assistant"
    family = gemma.GEMMA4_UNIFIED if is_unified else gemma.GEMMA4
    own = parse_layers(settings.get("text_config", ConfigDict), settings.origin, family)
    head = StoredHead(source.name, hf_files.read_tensors(source, settings), _LAYOUT, target)
    config = build(
        head, own, settings.dimension("backbone_hidden_size", 3840 if is_unified else 1536)
    )
    if settings.flag("use_ordered_embeddings"):
        return head.checkpoint(_with_centroids(head, config, settings))
    head.drop("masked_embedding.")
    return head.checkpoint(config)


def parse_layers(values: ConfigDict, origin: str, family: Family = gemma.GEMMA4) -> ModelConfig:
    """Parses the layers as if they had KV caches of their own. `build` gives them the target's."""
    settings = HfSettings(values, {}, origin)
    supported: ConfigDict = {
        "num_kv_shared_layers": [0, settings.layers],
        "hidden_size_per_layer_input": [0],
        "enable_moe_block": [False],
        "use_double_wide_mlp": [False],
    }
    settings.refuse_others(supported)
    plain = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "architectures": None}
    return parse_family(family, values | plain, origin)


def build(head: StoredHead, own: ModelConfig, target_hidden_size: int) -> AssistantConfig:
    layers = tuple(_reading_target(head, layer) for layer in own.layer_configs)
    # Its own embedding table only gives the logits.
    if table := head.tensors.pop(head.layout.name("embedding"), None):
        head.tensors.setdefault(head.layout.name("output"), table)
    return AssistantConfig(
        **head.common_fields(replace(own, layer_configs=layers), target_hidden_size),
        embedding_scale=head.target.config.embedding_scale,
    )


def _reading_target(head: StoredHead, layer: LayerConfig) -> LayerConfig:
    """A layer reads the last of the target's KV caches that is of its type, sliding or full."""
    target, wanted = head.target.config, layer.mixer.kv_shape
    assert wanted
    assert isinstance(layer.mixer, AttentionConfig)
    last = target.layer_configs[-1].mixer
    if not (isinstance(last, AttentionConfig) and last.value_norm_epsilon):
        raise head.misfit("it reads the KV cache of a Gemma 4 model, and the target is not one")
    layer_type = "sliding" if wanted.window else "full"
    sources = [
        i for i, each in target.kv_shapes.items() if bool(each.window) == bool(wanted.window)
    ]
    if not sources:
        raise head.misfit(f"the target has no {layer_type} layer whose KV cache it could read")
    if (actual := target.kv_shapes[sources[-1]]) != wanted:
        raise head.misfit(
            f"its {layer_type} layers read a KV cache with {_describe(wanted)}, "
            f"and the target's has {_describe(actual)}"
        )
    return replace(layer, mixer=replace(layer.mixer, kv_source=sources[-1]))


def _describe(shape: KvShape) -> str:
    window = f" and a window of {shape.window}" if shape.window else ""
    return f"{shape.kv_heads} heads of {shape.head_dim}{window}"


def _with_centroids(
    head: StoredHead, config: AssistantConfig, settings: HfSettings
) -> AssistantConfig:
    """Puts each centroid's rows of the output table together."""
    vocabulary, count = config.vocabulary, settings.dimension("num_centroids", 2048)
    if vocabulary % count:
        raise settings.error(f"num_centroids ({count}) does not divide vocab_size ({vocabulary})")
    top_k = settings.get("centroid_intermediate_top_k", Annotated[int, Meta(ge=1, le=count)], 32)
    name = head.layout.name("output")
    for each in (_ORDERING, name):
        if each not in head.tensors:
            raise ForedraftError(f"{head.name} lacks the tensor {each}")
    order = TokenIds.checked(head.tensors[_ORDERING], vocabulary, f"{_ORDERING} of {head.name}")
    table = head.tensors[name]
    if table.shape != (vocabulary, config.hidden_size) or isinstance(table, TensorView):
        raise ForedraftError(
            f"the output table of {head.name} is not an unquantized matrix of the shape "
            f"{(vocabulary, config.hidden_size)}, which its settings imply"
        )
    shape = count, vocabulary // count, config.hidden_size
    head.tensors |= {_ORDERING: order, name: ReorderedRows.over(table, shape=shape, order=order)}
    return replace(config, centroids=count, centroid_top_k=top_k, mapped_vocabulary=vocabulary)
