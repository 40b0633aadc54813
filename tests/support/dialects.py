"""A small chat template for each family's way of writing thoughts and calls, and their models."""

from contextlib import closing
from typing import NamedTuple

from foredraft import SamplingParams
from foredraft._core.records import allows
from foredraft._text.chat.renderer import ChatOptions
from foredraft._text.chat.tools import ToolSet
from foredraft._text.reply.gate import ThoughtGate
from foredraft._text.reply.reader import ReplyReader
from support.checkpoints import (
    VOCABULARY,
    edit_json,
    make_tokenizer,
    random_checkpoint,
    reciting_checkpoint,
)


class Family(NamedTuple):
    template: str
    special: tuple = ()
    visible: tuple = ()  # Added tokens that are not special.
    thinks: bool = False  # Whether its template writes earlier thoughts.
    is_parallel: bool = True
    has_prose: bool = True  # Whether its template keeps prose before calls.


_TOOLS = "{% for t in tools or [] %}{{ t.function | tojson }}\n{% endfor %}"
_EACH_CALL = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
_ARGUMENTS = "{{ f.arguments | tojson }}"


def _turns(assistant, opening="", tools=_TOOLS):
    return (
        tools + "{% for m in messages %}<s>{{ m.role }}:"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant:" + opening + "{% endif %}"
    )


def _if_thought(text):
    return "{% if m.reasoning_content %}" + text + "{% endif %}"


_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_NEW_LINE = "{{ '\n' if m.content or not loop.first }}"
_HERMES_CALLS = (
    _EACH_CALL + _NEW_LINE + '<tool_call>\n{"name": "{{ f.name }}", "arguments": '
    "{{ f.arguments | tojson }}}\n</tool_call>{% endfor %}"
)
_XML_CALLS = (
    _EACH_CALL + _NEW_LINE + "<tool_call>\n<function={{ f.name }}>\n"
    "{% for k, v in f.arguments | items %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
    "\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
)
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | items %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    _TOOLS + "{{ reasoning_effort | default('medium') }}{% for m in messages %}"
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant "
    "to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _ARGUMENTS + "<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}</s>{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Take turns.') }}"
    "{% endif %}{% endfor %}"
)
_NINE = "{{ c.id if c.id | length == 9 else raise_exception('An id has nine characters.') }}"
_THINK_TAGS = ("<think>", "</think>")
_HERMES_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

FAMILIES = {
    "hermes": Family(
        _turns(
            _if_thought(_THINK) + "{{ m.content }}" + _HERMES_CALLS,
            "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
        ),
        visible=(*_THINK_TAGS, *_HERMES_TAGS),
        thinks=True,
    ),
    "qwen xml": Family(
        _turns(_THINK + "{{ m.content }}" + _XML_CALLS, "<think>\n"),
        visible=(*_THINK_TAGS, *_HERMES_TAGS),
        thinks=True,
    ),
    "gemma": Family(
        _GEMMA_VALUE
        + _turns(
            _if_thought("<|channel>thought\n{{ m.reasoning_content }}\n<channel|>")
            + _EACH_CALL
            + "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>{% endfor %}"
            "{{ m.content }}"
        ),
        special=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        thinks=True,
        has_prose=False,
    ),
    "harmony": Family(
        _HARMONY,
        special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
        thinks=True,
        is_parallel=False,
        has_prose=False,
    ),
    "llama": Family(
        _turns(
            "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
            '{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
        special=("<|python_tag|>", "<|eom_id|>"),
        is_parallel=False,
        has_prose=False,
    ),
    "mistral": Family(
        _ALTERNATING
        + _turns(
            "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
            "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}"
            "{% endfor %}{% endif %}"
            + _EACH_CALL
            + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}"
        ),
        special=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
        thinks=True,
    ),
    "mistral list": Family(
        _ALTERNATING
        + _turns(
            "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS][" + _EACH_CALL + "{{ ', ' if "
            'not loop.first }}{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, '
            '"id": "' + _NINE + '"}{% endfor %}]{% endif %}'
        ),
        special=("[TOOL_CALLS]",),
    ),
    "lfm2": Family(
        _turns(
            "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
            "{% if m.tool_calls %}<|tool_call_start|>["
            + _EACH_CALL
            + "{{ ', ' if not loop.first }}"
            "{{ f.name }}({% for k, v in f.arguments | items %}{{ ', ' if not loop.first }}"
            "{{ k }}={{ [v] | string | replace('[', '', 1) | reverse | replace(']', '', 1) "
            "| reverse }}{% endfor %}){% endfor %}]<|tool_call_end|>{% endif %}"
        ),
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
        visible=_THINK_TAGS,
        thinks=True,
    ),
    # These four show tools, but leave it to their caller to write calls into the content.
    "early lfm2": Family(
        _turns("{{ m.content }}"), special=("<|tool_call_start|>", "<|tool_call_end|>")
    ),
    "granite": Family(_turns("{{ m.content }}"), special=("<|tool_call|>",)),
    "smollm3": Family(
        _turns("{{ m.content }}", tools="Use <think></think> and <tool_call>." + _TOOLS).replace(
            "{{ m.role }}", "{{ 'user' if m.role == 'tool' else m.role }}"
        ),
        visible=(*_THINK_TAGS, *_HERMES_TAGS),
    ),
    "inline thoughts": Family(
        _turns(
            "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}"
            "{{ m.content.split('</think>')[-1] if later else m.content }}"
        ),
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
        visible=_THINK_TAGS,
        thinks=True,
    ),
    "no tools": Family(_turns("{{ m.content }}", tools="")),
}
# The same, with tags that are ordinary text.
for _name in ("hermes", "qwen xml", "gemma", "mistral", "lfm2"):
    FAMILIES[f"{_name} as text"] = FAMILIES[_name]._replace(special=(), visible=())


def write_family(folder, family, make=random_checkpoint, words=(), **settings):
    """`words` become single tokens. A reciting model's `script` is given as text."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens(list(family.special))
    tokenizer.add_tokens([*family.visible, *words])
    size = VOCABULARY + len(family.special) + len(family.visible) + len(words)
    if script := settings.pop("script", None):
        settings["script"] = tokenizer.encode(script, add_special_tokens=False).ids
    make(folder, vocab_size=size, **{"max_position_embeddings": 16384} | settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=family.template)
    return folder


def rendered(llm, messages, tools=None, choice="auto", **options):
    tool_set = ToolSet.of(tools, choice, parallel=options.pop("parallel", True))
    return llm._service.inputs.renderer.render(messages, ChatOptions(tool_set=tool_set, **options))


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list


class ReplyJudge:
    """Puts tokens before one request's masks and its reader, as if the model had written them."""

    def __init__(self, llm, messages, params=None, **options):
        self.tokenizer = llm._service.tokenizer
        self.prompt, context = rendered(llm, messages, **options)
        prompt = self.tokenizer.encode_rendered(self.prompt)
        self.request = llm._service.inputs.make(prompt, params or SamplingParams(), context)

    def tokens(self, text):
        """Ends with an end token."""
        tokens = self.tokenizer.encode_rendered(text) if isinstance(text, str) else list(text)
        ends = self.request.stop_tokens
        stop = next((at for at, token in enumerate(tokens) if token in ends), None)
        return [*tokens, min(ends)] if stop is None else tokens[: stop + 1]

    def allows(self, text):
        return self.refused(text) is None

    def refused(self, text):
        """The text up to the first token that is masked, or None."""
        tokens, rules = self.tokens(text), self.request.reply
        with closing(rules.grammar.matcher()) as matcher:
            constraint = ThoughtGate(rules.thought, matcher) if rules.thought else matcher
            for at, token in enumerate(tokens):
                mask = constraint.allowed(())
                assert not matcher.error, matcher.error
                if not (mask is None or allows(mask, token)):
                    return self.tokenizer.decode(tokens[: at + 1], with_special=True)
                constraint.commit([token])
        return None

    def read(self, text):
        *tokens, _ = self.tokens(text)
        reader = ReplyReader(self.request.reply.form, self.tokenizer, self.request.prompt)
        deltas = [reader.read(token, is_last=False, may_stop=True) for token in tokens]
        deltas.append(reader.read(None, is_last=True, may_stop=True))
        calls = reader.calls.calls if reader.calls else []
        for call in calls:
            parts = [part for each in deltas for part in each.calls if part.index == call.index]
            assert "".join(part.arguments for part in parts) == call.arguments
        return Reply(
            "".join(each.reasoning for each in deltas),
            "".join(each.content for each in deltas),
            [(call.name, call.arguments) for call in calls],
        )


THOUGHT, PROSE, ANSWER = "I should look it up.", "Looking.", "It is wet."


def write_agent(folder):
    """A model that thinks, says so and calls `weather`, and answers once it has a result."""
    words = [
        *("I should", " look it up.", PROSE, "It is", " wet."),
        *('\n{"name": "weather", "arguments": {"city": ', '"Os', 'lo"}}\n'),
    ]
    call = f"<tool_call>{''.join(words[-3:])}</tool_call>"
    script = f"!<think>{THOUGHT}</think>\n{PROSE}{call}</s>?{ANSWER}</s>"
    opening = "{{ '?' if messages[-1].role == 'tool' else '!' }}"
    template = _turns(_if_thought(_THINK) + "{{ m.content }}" + _HERMES_CALLS, opening)
    family = FAMILIES["hermes"]._replace(template=template)
    return write_family(folder, family, reciting_checkpoint, words, script=script)
