"""Works out, for one request, how its reply is constrained and how it is read."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Event
from typing import NamedTuple

from foredraft._core.records import Grammar
from foredraft._text.calls.formats import HARMONY, RESULT_TAGS
from foredraft._text.calls.reader import CallReader
from foredraft._text.chat.renderer import ReplyContext
from foredraft._text.grammar.compiler import CompiledGrammar, GrammarCompiler
from foredraft._text.json_schemas import Schema
from foredraft._text.markup import Markup
from foredraft._text.reply.gate import ThoughtRule
from foredraft._text.reply.lark import AnswerGrammar
from foredraft._text.reply.loosening import RequestSchema, compile_loosened
from foredraft._text.reply.reader import ReplyFormat, special_tokens_in
from foredraft._text.reply.thought import Stage, ThoughtScanner
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError
from foredraft._types.options import SamplingParams


class ReplyRules(NamedTuple):
    form: ReplyFormat
    grammar: CompiledGrammar | None = None  # For the answer alone.
    thought: ThoughtRule | None = None  # None unless masks depend on where the thought ends.


@dataclass(frozen=True)
class ReplyCompiler:
    tokenizer: Tokenizer
    grammars: GrammarCompiler
    vocabulary: int
    end_tokens: frozenset[int]

    @cached_property
    def grammar_ends(self) -> tuple[int, ...]:
        size = min(self.tokenizer.size, self.vocabulary)
        return tuple(sorted(token for token in self.end_tokens if token < size))

    def compile(
        self, params: SamplingParams, context: ReplyContext, abandoned: Event | None
    ) -> ReplyRules:
        """Waits for any grammar to compile. Once `abandoned` is set, it stops and raises."""
        has_answer_rule = params.json_schema is not None or params.regex is not None
        form = self._format(params, context, has_answer_rule)
        limit = params.max_reasoning_tokens
        if limit is None:
            limit = context.max_reasoning_tokens
        # In Harmony, only a grammar keeps a model from beginning a second thought.
        is_one_thought = form.has_headers and limit is not None and not params.ignore_eos
        grammar = None
        if has_answer_rule or context.tool_set or is_one_thought:
            form, grammar = self._constrained(form, params, context, abandoned)
        if not form.thought or (limit is None and not grammar):
            return ReplyRules(form, grammar)
        # A turn that ended inside its thought would have neither the answer nor a call.
        banned = self.grammar_ends if has_answer_rule or context.tool_set else ()
        return ReplyRules(form, grammar, ThoughtRule(form.thought, limit, self.vocabulary, banned))

    def _format(
        self, params: SamplingParams, context: ReplyContext, has_answer_rule: bool
    ) -> ReplyFormat:
        calls, stops = context.call_format, tuple(params.stop or ())
        thought = context.thought_format if context.stage is not Stage.ANSWER else None
        tags = [*(thought.tags if thought else ()), *special_tokens_in(stops, self.tokenizer)]
        if context.tool_set or calls is HARMONY:
            tags += [*calls.tags, *calls.syntax.tags]
        markup = Markup(self.tokenizer, tags)
        scanner = (
            ThoughtScanner(thought, context.stage, markup, self.tokenizer) if thought else None
        )
        return ReplyFormat(
            markup=markup,
            stops=stops,
            thought=scanner,
            has_headers=calls is HARMONY,
            has_answer_rule=has_answer_rule,
            text_has_thought=not (has_answer_rule or context.tool_set),
        )

    def _constrained(
        self,
        form: ReplyFormat,
        params: SamplingParams,
        context: ReplyContext,
        abandoned: Event | None,
    ) -> tuple[ReplyFormat, CompiledGrammar]:
        self._check(params, context, form.has_answer_rule)
        functions = context.tool_set.callable if context.tool_set else []
        schemas = [RequestSchema(f.arguments_schema(), bool(f.strict), f.name) for f in functions]
        if isinstance(params.json_schema, dict):
            schemas.append(RequestSchema(params.json_schema, params.strict_schema is not False))
        grammar = self._grammar(form.markup, params, context)

        def compile_grammar(loosened: list[Schema]) -> tuple[CompiledGrammar, list[Schema]]:
            rules = Grammar(grammar.lark(loosened), self.grammar_ends)
            return self.grammars.compile(rules, abandoned), loosened

        compiled, enforced = compile_loosened(schemas, compile_grammar)
        if functions:
            by_name = {f.name: schema for f, schema in zip(functions, enforced, strict=False)}
            reader = partial(
                CallReader, grammar.form, form.markup, by_name, after_prose=grammar.prose_may_lead
            )
            form = replace(form, new_call_reader=reader)
        return form, compiled

    def _check(self, params: SamplingParams, context: ReplyContext, has_answer_rule: bool) -> None:
        if params.ignore_eos:
            raise OptionError(
                "ignore_eos cannot go with a schema, a regex or tools, which must end"
            )
        if not self.grammar_ends:
            raise OptionError(
                "a schema, a regex or tools need an end token, and the model has none"
            )
        name = "json_schema" if params.regex is None else "regex"
        may_call = context.tool_set and context.tool_set.callable
        is_ambiguous = params.regex is not None or not context.call_format.may_follow_prose
        if may_call and has_answer_rule and is_ambiguous:
            raise OptionError(f"with {name}, this model's calls cannot be told from its answers")
        if has_answer_rule and context.has_begun:
            raise OptionError(f"{name} describes a whole answer, so it cannot continue a message")

    def _grammar(
        self, markup: Markup, params: SamplingParams, context: ReplyContext
    ) -> AnswerGrammar:
        grammar = AnswerGrammar(
            markup=markup,
            regex=params.regex,
            has_schema=params.json_schema is not None,
            is_strict=params.strict_schema is not False,
            tool_set=context.tool_set,
            form=context.call_format,
            has_begun=context.has_begun,
        )
        if not context.tool_set:
            return grammar
        matched_by_id = self.grammars.vocabulary(self.grammar_ends).matched_by_id
        visible = {
            text: token
            for text, token in self.tokenizer.added_tokens.items()
            if token in matched_by_id and token not in self.end_tokens
            if text not in self.tokenizer.special_tokens and text not in context.call_format.tags
        }
        results = [visible.pop(tag) for tag in RESULT_TAGS if tag in visible]
        return replace(grammar, prose_tokens=list(visible.values()), result_tokens=results)
