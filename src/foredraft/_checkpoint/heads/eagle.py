"""Reads EAGLE-3, as its authors, SpecForge and speculators save it."""

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import hf_files
from foredraft._checkpoint.heads.stored import LayerIds, StoredHead
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._models.config import ModelConfig
from foredraft._models.heads.eagle import EagleConfig

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYOUT = hf_files.head_layout(
    {
        "fc": "fc",
        "feature_norm": "hidden_norm",
        "joined_norm": "input_norm",
        **{f"tap_norm_{tap}": f"fc_norm.{tap}" for tap in range(64)},
    },
    {"output_tokens": "d2t"},
)
_SUPPORTED: ConfigDict = {
    "use_aux_hidden_state": [True],
    "use_input_layernorm_in_first_layer": [True],
    "use_last_layernorm": [True],
    "use_mtp_layernorm": [False],
    "parallel_draft_step": [1],
    "parallel_drafting": [False],
    "logit_scale": [1],
    "final_logit_softcapping": [],
}


def read(source: CheckpointFiles, target: Checkpoint) -> Checkpoint:
    settings = hf_files.read_settings(source)
    taps = _taps(settings, target.config.layers)
    settings = settings.overridden(settings.get("eagle_config", ConfigDict, {}))
    settings.refuse_others(_SUPPORTED)
    tensors = hf_files.renamed(hf_files.read_tensors(source, settings), {"midlayer.": "layers.0."})
    head = StoredHead(source.name, tensors, _LAYOUT, target)
    head.drop("verifier_")  # speculators copies these from the target, for training.
    own = hf_files.parse_layers(settings, qk_norm=head.has("query_norm", 0))
    return build(head, own, settings, taps)


def build(head: StoredHead, own: ModelConfig, settings: HfSettings, taps: list[int]) -> Checkpoint:
    joined_norm = settings.flag("norm_before_fc")
    if not joined_norm:
        head.drop("input_norm.")  # Some releases of speculators save it though it is unused.
    config = EagleConfig(
        **head.common_fields(own, settings.dimension("target_hidden_size", own.hidden_size)),
        **head.table_fields(own.hidden_size),
        tapped_layers=head.taps(taps),
        norm_before_residual=settings.flag("norm_before_residual"),
        joined_norm=joined_norm,
        tap_norms=settings.flag("fc_norm"),
        norm_output=settings.flag("norm_output"),
    )
    return head.checkpoint(config)


def _taps(settings: HfSettings, target_layers: int) -> list[int]:
    """Returns the layers that the tapped states enter, as speculators' top-level list does.

    The other formats name the layers that the states leave. But some publishers put layers that
    are entered in eagle_config. Their lists are the original's own, or end past the last layer.
    """
    original = [2, target_layers // 2, target_layers - 3]
    nested = HfSettings(settings.get("eagle_config", ConfigDict, {}), {}, settings.origin)
    if settings.values.get(_TAPS):
        return list(settings.get(_TAPS, LayerIds))
    if nested.values.get(_TAPS):
        listed: list[int] = nested.get(_TAPS, LayerIds)
        are_entered = listed == original or max(listed) == target_layers
        return listed if are_entered else [layer + 1 for layer in listed]
    if settings.values.get("target_layer_ids"):
        return [layer + 1 for layer in settings.get("target_layer_ids", LayerIds)]
    return original
