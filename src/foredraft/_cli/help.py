"""Lays out the help of each command: examples, and then its options in groups, the common first."""

from collections.abc import Sequence
from inspect import cleandoc
from typing import Any

from typer.core import TyperCommand

from foredraft._cli.flags import names_of
from foredraft._types.options import EngineOptions, SamplingParams, Speculation

# The \b keeps Click from joining the lines.
FIRST_STEPS = """\b
`foredraft COMMAND -h` gives a command's options and examples. To begin:
  foredraft chat HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8"""
EXAMPLES = {
    "generate": """
        foredraft generate MODEL "Why is the sky blue?" --quantize int8
        cat notes.txt | foredraft generate MODEL "Summarise this."
        foredraft generate MODEL --prompts prompts.csv --output answers.jsonl
    """,
    "chat": """foredraft chat MODEL --quantize int8 --system "Answer briefly." """,
    "serve": "foredraft serve MODEL --quantize int8 --port 8000",
    "pull": "foredraft pull MODEL",
    "bench": "foredraft bench MODEL --quantize int8 --report report.html",
    "distill": "foredraft distill MODEL --prompts prompts.jsonl --out my-draft",
    "draft-worker": "foredraft draft-worker MODEL --key keys/worker.key",
    "draft-keys": "foredraft draft-keys keys",
}

_MODEL = (
    "quantize",
    "dtype",
    "draft",
    "max_context",
    "chat_template",
    "special_tokens_in_messages",
)
_FORM = ("json_schema", "regex", "strict_schema")
_LENGTH = ("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")
_MEMORY = ("kv_cache_tokens", "prefix_cache_tokens", "kv_quantize", "weight_cache")
_DRAFTING = ("method", "draft_tokens", "acceptance", "draft_quantize", "prediction", "trace")
# An option is in the first group that names it, so a new one needs no entry here.
_GROUPS: dict[str, Sequence[str]] = {
    "Model": _MODEL,
    "Length and form of the answer": (*_LENGTH, "max_reasoning_tokens", *_FORM),
    "Sampling": [name for name in names_of(SamplingParams) if name not in _DRAFTING],
    "Memory": _MEMORY,
    "Hardware": [name for name in names_of(EngineOptions) if name not in _DRAFTING],
    "Speculation (the defaults need no tuning)": (*_DRAFTING, *names_of(Speculation)),
}
_FEW_OPTIONS = 14  # A command with no more than this lists them together.


class GroupedCommand(TyperCommand):
    """Typer's own groups need Rich's layout, which would also wrap errors in boxes."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rest = {parameter.name: parameter for parameter in self.get_params(ctx)}
        arguments = [name for name, each in rest.items() if each.param_type_name == "argument"]
        groups = {"Arguments": arguments} | (_GROUPS if len(rest) > _FEW_OPTIONS else {})
        sections: dict[str, list[Any]] = {"Arguments": [], "Options": []}
        for title, names in groups.items():
            sections[title] = [rest.pop(name) for name in names if name in rest]
        sections["Options"] = list(rest.values())
        for title, parameters in sections.items():
            if parameters:
                with formatter.section(title):
                    formatter.write_dl([each.get_help_record(ctx) for each in parameters])

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        super().format_help_text(ctx, formatter)
        lines = cleandoc(EXAMPLES[str(self.name)]).splitlines()
        with formatter.section("Examples" if len(lines) > 1 else "Example"):
            for line in lines:  # The formatter's own methods would wrap a command.
                formatter.write(f"  {line.strip()}\n")
