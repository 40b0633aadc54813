"""Builds an answer's grammar from its schema, regex and tools, in llguidance's Lark syntax."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from foredraft._text.calls.formats import HARMONY, HERMES, RESULT_TAGS, CallFormat
from foredraft._text.calls.reader import text_may_follow
from foredraft._text.chat.tools import ToolSet
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import ANYTHING, LarkRules, any_of, json_expression, quoted
from foredraft._text.markup import Markup
from foredraft._text.reply import channels
from foredraft._types.errors import NestingError, OptionError


def regex_expression(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise OptionError("the regex ends in a backslash that escapes nothing")
    return f"/{regex_to_lark(regex, 'dw')}/"


@dataclass(frozen=True, kw_only=True)
class AnswerGrammar:
    """All that decides the grammar, but for the schemas, which may have to be loosened."""

    markup: Markup
    regex: str | None = None
    has_schema: bool = False
    is_strict: bool = True
    tool_set: ToolSet | None = None
    form: CallFormat = HERMES
    has_begun: bool = False  # Whether the answer continues a message, whose header is written.
    # Added tokens that appear in decoded text, such as <code>. llguidance matches these only by id,
    # and never by their text, so the grammar must name their ids.
    prose_tokens: Collection[int] = ()
    result_tokens: Collection[int] = ()

    @property
    def has_answer_rule(self) -> bool:
        return self.has_schema or self.regex is not None

    @property
    def prose_may_lead(self) -> bool:
        """Whether a call may begin after the answer's first character."""
        is_required = self.tool_set and self.tool_set.is_required
        return self.form.may_follow_prose and not (self.has_answer_rule or is_required)

    def lark(self, schemas: Sequence[Schema]) -> str:
        """`schemas` has one for each tool that may be called, and then any for the answer."""
        rules, tool_set = LarkRules(self.markup), self.tool_set
        if self.has_schema:
            answer = json_expression(schemas[-1], is_strict=self.is_strict)
        else:
            answer = self._prose(rules) if self.regex is None else regex_expression(self.regex)
        if self.form is HARMONY and not self.has_begun:
            answer = f"{rules.literal(channels.FINAL)} {rules.rule(answer)}"
        if not (tool_set and tool_set.callable):
            return rules.text(answer)
        try:
            calls = f"{self._opening(rules)} {self._calls(rules, tool_set, schemas)}"
        except RecursionError:
            raise NestingError from None
        return rules.text(calls if tool_set.is_required else f"{rules.rule(answer)} | {calls}")

    def _prose(self, rules: LarkRules) -> str:
        return f"{self._prose_to_last_token(rules)} {self._plain_text(rules)}?"

    def _plain_text(self, rules: LarkRules) -> str:
        """Text that holds no call's opening, and no result that the model has made up."""
        form = self.form
        anywhere = [form.openings[0]] if form.may_follow_prose else []
        if form is HERMES and self.tool_set and self.tool_set.callable:
            # Where the tags are text, their start is banned, or a model would just misspell them.
            ending = "" if self.result_tokens else "esponse>"
            anywhere += [tag.removesuffix(ending) for tag in RESULT_TAGS]
        banned = [f"{ANYTHING} {quoted(text)}" for text in anywhere]
        if form is not HARMONY:  # There, prose comes after a header and so never at the start.
            banned += [quoted(text) for text in form.openings if text not in anywhere]
        return rules.terminal(f"/(?s:.+)/ & ~(({' | '.join(banned)}) {ANYTHING})")

    def _prose_to_last_token(self, rules: LarkRules) -> str:
        """Prose up to the last of its added tokens."""
        if not self.prose_tokens:
            return '""'
        return rules.rule(f"({self._plain_text(rules)}? {_any_token(self.prose_tokens)})*")

    def _opening(self, rules: LarkRules) -> str:
        form = self.form
        first, at_start = form.openings[0], rules.literal(*form.openings)
        if not self.prose_may_lead:
            return at_start
        if form is HARMONY:
            header = "" if self.has_begun else rules.literal(channels.PREAMBLE)
            later = f"{header} {self._prose(rules)} {rules.literal(channels.NEXT_MESSAGE + first)}"
            return later if self.has_begun else any_of([at_start, later])
        if self.markup.mark(first) in self.markup.ids:
            return f"{self._prose(rules)} {at_start}"
        lead = rules.terminal(f"{self._plain_text(rules)}? {quoted(first)}")
        return f"{self._prose_to_last_token(rules)} {rules.rule(lead, '[lazy]')}"

    def _calls(self, rules: LarkRules, tool_set: ToolSet, schemas: Sequence[Schema]) -> str:
        form, functions = self.form, []
        for function, schema in zip(tool_set.callable, schemas, strict=False):
            heads = rules.literal(*(function.name + each for each in form.before_arguments))
            arguments = form.syntax.rules(rules, schema, is_strict=bool(function.strict))
            functions.append(f"{heads} {arguments.arguments()}")
        call = rules.rule(
            f"{rules.literal(form.before_name)} {any_of(functions)} {rules.literal(*form.closings)}"
        )
        calls = f"{rules.literal(*form.list_openings)} {call}"
        if tool_set.is_parallel and form.separator:
            calls += f" ({rules.literal(form.separator)} {call})*"
            if text_may_follow(form):
                calls += f" {self._trailing_text(rules, form.separator)}?"
        return f"{calls} {rules.literal(form.ending)}"

    def _trailing_text(self, rules: LarkRules, separator: str) -> str:
        """A new line that holds no call. The reader ends the turn as soon as it sees one."""
        text = rules.terminal(f'("\\n" {ANYTHING}) & ~({quoted(separator)} {ANYTHING})')
        tokens = [*self.prose_tokens, *self.result_tokens]
        return rules.rule(f"{text} {_any_token(tokens)}?" if tokens else text)


def _any_token(tokens: Collection[int]) -> str:
    return f"<[{','.join(map(str, sorted(tokens)))}]>"
