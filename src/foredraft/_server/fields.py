"""Reads the fields that clients send for other servers.

A field that cannot change the answer is dropped, another engine's name for one of ours is read, and
the rest are refused together. A route's own field of the same name always comes first.
"""

import re
from collections.abc import Collection
from typing import Any

from foredraft._server.errors import ApiError, Json
from foredraft._types.validation import json_object

# These label a request, or say how a hosted service or another engine is to store or schedule it.
_DROPPED = {
    *("user", "metadata", "client_metadata", "safety_identifier", "request_id", "store"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_control", "diagnostics"),
    *("service_tier", "speed", "inference_geo", "max_tool_calls", "verbosity"),
    *("cache_prompt", "keep_alive", "id_slot", "priority", "timings_per_token", "return_progress"),
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
}
# Each entry is a value, and the fields that ask for nothing with it. 0 equals false, and 1 true.
_NEUTRAL_FIELDS: list[tuple[object, str]] = [
    (1, "n best_of typical_p tfs_z length_penalty skip_special_tokens"),
    (0, "top_a top_n_sigma mirostat dynatemp_range xtc_probability dry_multiplier min_keep"),
    (0, "repetition_penalty n_probs top_logprobs echo background use_beam_search"),
    (0, "include_stop_str_in_output with_pieces return_token_strs"),
    (1, "parse_special"),
    (-1, "seed top_n_sigma max_completion_tokens max_output_tokens max_reasoning_tokens"),
    ("", "stop model suffix grammar reasoning_effort tool_choice"),
    ([], "functions logit_bias bad_words mcp_servers context_management stop stop_sequences"),
    ({"edits": []}, "context_management"),
    ({"type": "text"}, "response_format"),
    ({}, "response_format stream_options options tool_choice"),
    ("none", "function_call"),
    ("auto", "function_call reasoning_format"),
    (["text"], "modalities"),
    ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, "context_management"),
]
# If a field is set under two names, these two values are overridden by the other one.
_NO_LIMIT = -1
_THINKING_ON = ("high", "reasoning_effort")
_RENAMED = {
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "guided_regex": "regex",
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("thinking_budget_tokens", "thinking_token_budget"), "max_reasoning_tokens"),
}


def own_fields(given: Json, known: Collection[str]) -> Json:
    """Returns the fields under the `known` names, or refuses those that have none."""
    fields: Json = {}
    refused = []
    for name, value in given.items():
        if _asks_for_nothing(name, value) or (name in _DROPPED and name not in known):
            continue
        translated = {name: value} if name in known else _translated(name, value)
        if translated is None or not translated.keys() <= set(known):
            refused.append(name)
            continue
        for own, setting in translated.items():
            if _asks_for_nothing(own, setting):
                continue
            if fields.get(own) in (None, _NO_LIMIT) or (fields[own], own) == _THINKING_ON:
                fields[own] = setting
            elif setting not in (fields[own], _NO_LIMIT) and (setting, own) != _THINKING_ON:
                raise ApiError(400, f"{own} is set twice, also under another name", param=own)
    if refused:
        message = f"{', '.join(refused)} {'is' if len(refused) == 1 else 'are'} not supported"
        raise ApiError(400, message, param=refused[0], code="unsupported_parameter")
    return fields


def _asks_for_nothing(name: str, value: object) -> bool:
    neutral = (names for each, names in _NEUTRAL_FIELDS if each == value)
    return value is None or any(name in names.split() for names in neutral)


def _translated(name: str, value: Any) -> Json | None:
    if name in _RENAMED:
        return {_RENAMED[name]: value}
    match name, value:
        case "guided_json" | "json_schema", dict():
            return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}
        case "guided_choice", [_, *_] if all(isinstance(each, str) for each in value):
            return {"regex": "|".join(map(_escape, value))}
        case "structured_outputs", dict() if len(value) == 1:
            [(kind, rule)] = value.items()
            return _translated(f"guided_{kind}", rule)
        case "think" | "enable_thinking", bool():
            return {"reasoning_effort": "high" if value else "none"}
        case "think", str():
            return {"reasoning_effort": value}
        case "guided_json", str():
            return _translated(name, json_object(name, value))
        case "thinking", {"type": "enabled" | "disabled" as kind}:
            effort = "high" if kind == "enabled" else "none"
            return {"reasoning_effort": effort, "max_reasoning_tokens": value.get("budget_tokens")}
        case "reasoning", dict() if value.keys() <= {"effort", "max_tokens", "enabled", "summary"}:
            switch = None if "enabled" not in value else "high" if value["enabled"] else "none"
            level, limit = value.get("effort") or switch, value.get("max_tokens")
            return {"reasoning_effort": level, "max_reasoning_tokens": limit}
        case "prompt_cache_options", dict() if not value.get("prewarm"):
            return {}
    return None


def _escape(text: str) -> str:
    """Unlike re.escape, this escapes only what Rust's syntax of regular expressions allows."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
