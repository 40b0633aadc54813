"""Reads the rope that a config.json describes, in its old or its current spelling."""

import logging
from typing import get_args

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._models.rope import ConfigScaling, Rope, RopeFraction, RopeTheta
from foredraft._types.options import Size
from foredraft._types.validation import checked

_log = logging.getLogger("foredraft")

_FRACTION = "partial_rotary_factor"
# The keys that transformers reads for each type of rope.
_ROPE_KEYS = {
    each.__struct_config__.tag: {"rope_type", _FRACTION, *each.__struct_fields__}
    for each in get_args(ConfigScaling)
}


def read_rope(family: Family, settings: HfSettings, layer_type: str) -> Rope:
    """Reads the rope of one type of layer.

    Current transformers writes rope_parameters, and older releases write rope_theta and
    rope_scaling. Gemma has a second rope for its sliding layers. Old configs give that rope's
    theta as rope_local_base_freq, and current ones key rope_parameters by the layer's type.
    """
    has_local_rope = "rope_local_base_freq" in settings.values
    name, theta_name = "rope_scaling", "rope_theta"
    fields = settings.get(name, ConfigDict, {})
    if has_local_rope and layer_type == "sliding_attention":
        fields, theta_name = {}, "rope_local_base_freq"
    if parameters := settings.get("rope_parameters", ConfigDict, {}):
        name = "rope_parameters"
        own = parameters.get(layer_type) if has_local_rope else parameters
        fields = checked(f"{name} in {settings.origin}", own, ConfigDict) | fields
    fields = {
        key: value
        for key, value in fields.items()
        if value is not None and key not in family.other_rope_keys
    }

    theta = fields.pop("rope_theta", settings.get(theta_name, RopeTheta, 10000.0))
    if "rope_type" in fields or "type" in fields:  # With no type, a factor is ambiguous.
        fields = _without_unread_keys(fields, f"{name} in {settings.origin}")
    fields.setdefault("rope_type", fields.pop("type", "default"))
    fraction = 1
    if family.partial_rope and fields["rope_type"] != "proportional":
        fraction = fields.pop(_FRACTION, settings.get(_FRACTION, RopeFraction, 1))
    elif fields.get(_FRACTION) == 1:
        del fields[_FRACTION]
    if fields["rope_type"] in ("yarn", "llama3"):
        # As in transformers, this setting wins if it is also given outside the rope's own.
        key = "original_max_position_embeddings"
        fields[key] = settings.get(key, Size | None) or fields.get(key, trained_context(settings))
    return Rope(
        checked(f"rope_theta in {settings.origin}", theta, RopeTheta),
        checked(f"{name} in {settings.origin}", fields, ConfigScaling),
        checked(f"{_FRACTION} in {settings.origin}", fraction, RopeFraction),
    )


def trained_context(settings: HfSettings) -> int:
    return int(settings.get("max_position_embeddings", Size, 2048))


def _without_unread_keys(fields: ConfigDict, where: str) -> ConfigDict:
    """Drops the keys that transformers ignores, such as attn_factor, and warns as it does."""
    rope_type = fields.get("rope_type", fields.get("type"))
    if not (known := _ROPE_KEYS.get(str(rope_type))):
        return fields  # The type is refused later.
    if unread := sorted(fields.keys() - known - {"type"}):
        _log.warning("Ignoring %.200s of %s, as transformers does", ", ".join(unread), where)
    return {key: value for key, value in fields.items() if key not in unread}
