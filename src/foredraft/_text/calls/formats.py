"""The text that each family writes around its calls' names and arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from foredraft._text.calls.gemma_arguments import GEMMA_ARGUMENTS
from foredraft._text.calls.json_arguments import JSON_ARGUMENTS
from foredraft._text.calls.python_arguments import PYTHON_ARGUMENTS
from foredraft._text.calls.syntax import ArgumentSyntax
from foredraft._text.calls.xml_arguments import XML_ARGUMENTS
from foredraft._text.lark_rules import CALL_ID

Spellings = tuple[str, ...]  # A model may write any of them, and `write` uses the first.


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A turn's calls are written as

    opening list_opening call (separator call)* ending
    call: before_name NAME before_arguments ARGUMENTS closing
    """

    openings: Spellings  # Only the first may come after prose.
    list_openings: Spellings = ("",)
    before_name: str = ""
    before_arguments: Spellings
    syntax: ArgumentSyntax = JSON_ARGUMENTS
    closings: Spellings = ("",)
    separator: str | None = None  # None if a turn has only one call.
    ending: str = ""
    tags: tuple[str, ...] = ()  # The parts of all this that may be single tokens.
    may_follow_prose: bool = True

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        calls = [
            f"{self.before_name}{each['name']}{self.before_arguments[0]}"
            f"{self.syntax.write(each['arguments'])}{self.closings[0]}"
            for each in functions
        ]
        listed = (self.separator or "").join(calls)
        return self.openings[0] + self.list_openings[0] + listed + self.ending


# Qwen2.5, Qwen3, Granite 4 and SmolLM3 write this too.
HERMES = CallFormat(
    openings=("<tool_call>",),
    before_name='\n{"name": "',
    before_arguments=('", "arguments": ',),
    closings=("}\n</tool_call>",),
    separator="\n<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
)
QWEN_XML = CallFormat(
    openings=("<tool_call>",),
    before_name="\n<function=",
    before_arguments=(">\n",),
    syntax=XML_ARGUMENTS,
    closings=("</function>\n</tool_call>",),
    separator="\n<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
)
GEMMA = CallFormat(
    openings=("<|tool_call>",),
    before_name="call:",
    before_arguments=("{",),
    syntax=GEMMA_ARGUMENTS,
    closings=("}<tool_call|>",),
    separator="<|tool_call>",
    tags=("<|tool_call>", "<tool_call|>"),
)
# gpt-oss names the function after the channel, while its template does so before.
HARMONY = CallFormat(
    openings=("<|channel|>commentary to=functions.", " to=functions."),
    before_arguments=tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("", "<|channel|>commentary")
        for content_type in (" <|constrain|>json", "<|constrain|>json", " json", "")
    ),
    tags=("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>"),
)
LLAMA = CallFormat(
    openings=tuple(
        f'{tag}{{{kind}"name": "'
        for tag in ("", "<|python_tag|>")
        for kind in ("", '"type": "function", ')
    ),
    before_arguments=('", "parameters": ',),
    closings=("}",),
    tags=("<|python_tag|>",),
    may_follow_prose=False,
)
MISTRAL = CallFormat(
    openings=("[TOOL_CALLS]",),
    before_arguments=("[ARGS]", f"[CALL_ID]{CALL_ID}[ARGS]"),
    separator="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
)
# Mistral 7B and Nemo.
MISTRAL_LIST = CallFormat(
    openings=("[TOOL_CALLS]",),
    list_openings=("[", " ["),
    before_name='{"name": "',
    before_arguments=('", "arguments": ',),
    closings=("}", f', "id": "{CALL_ID}"}}'),
    separator=", ",
    ending="]",
    tags=("[TOOL_CALLS]",),
)
LFM2 = CallFormat(
    openings=("<|tool_call_start|>",),
    list_openings=("[",),
    before_arguments=("(",),
    syntax=PYTHON_ARGUMENTS,
    closings=(")",),
    separator=", ",
    ending="]<|tool_call_end|>",
    tags=("<|tool_call_start|>", "<|tool_call_end|>"),
)
GRANITE_3 = CallFormat(
    openings=("<|tool_call|>",),
    list_openings=("[", " ["),
    before_name='{"name": "',
    before_arguments=('", "arguments": ',),
    closings=("}",),
    separator=", ",
    ending="]",
    tags=("<|tool_call|>",),
)

CALL_FORMATS = (HERMES, QWEN_XML, GEMMA, HARMONY, LLAMA, MISTRAL, MISTRAL_LIST, LFM2, GRANITE_3)
RESULT_TAGS = ("<tool_response>", "</tool_response>")  # Hermes's, which a model may not write.
