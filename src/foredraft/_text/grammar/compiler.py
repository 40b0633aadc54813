"""Checks a request's grammar before the request is queued."""

import hashlib
import threading
from collections import OrderedDict
from contextlib import closing
from typing import NamedTuple

from foredraft._core.records import Grammar
from foredraft._text.grammar import messages
from foredraft._text.grammar.connection import GrammarConnection
from foredraft._text.grammar.matcher import GrammarMatcher, wait_for_any
from foredraft._text.grammar.pool import GrammarPool
from foredraft._types.errors import AbandonedError, ForedraftError, OptionError

_REMEMBERED_GRAMMARS = 2048  # Loosening one request's schemas may try dozens.
_POLL_SECONDS = 0.02


class CompiledGrammar(NamedTuple):
    """A grammar that is known to have a first mask."""

    processes: GrammarPool
    grammar: Grammar

    def matcher(self) -> GrammarMatcher:
        return GrammarMatcher(self.processes, self.grammar)


class _Problem(NamedTuple):
    kind: type[OptionError]
    message: str


class GrammarCompiler:
    """Any thread may call it. Its methods block, but hold neither the GIL nor a core."""

    def __init__(self, processes: GrammarPool) -> None:
        self._pool = processes
        self._problems: OrderedDict[bytes, _Problem | None] = OrderedDict()
        self._lock = threading.Lock()
        self._vocabularies: dict[tuple[int, ...], messages.Vocabulary] = {}
        self._vocabulary_lock = threading.Lock()

    def compile(self, grammar: Grammar, abandoned: threading.Event | None) -> CompiledGrammar:
        key = hashlib.sha256(ascii(grammar).encode()).digest()
        with self._lock:
            is_known, problem = key in self._problems, self._problems.get(key)
        if not is_known:
            problem = self._problem_of(grammar, abandoned)
        with self._lock:
            self._problems[key] = problem
            self._problems.move_to_end(key)
            if len(self._problems) > _REMEMBERED_GRAMMARS:
                self._problems.popitem(last=False)
        if problem:
            raise problem.kind(problem.message)
        return CompiledGrammar(self._pool, grammar)

    def vocabulary(self, end_tokens: tuple[int, ...]) -> messages.Vocabulary:
        """The tokens as llguidance sees them. Building its table here would stall every thread."""
        with self._vocabulary_lock:
            if end_tokens not in self._vocabularies:
                self._vocabularies[end_tokens] = self._fetch_vocabulary(end_tokens)
            return self._vocabularies[end_tokens]

    def _problem_of(self, grammar: Grammar, abandoned: threading.Event | None) -> _Problem | None:
        """The process then stays idle in the pool, where the request's sequence finds it."""
        with closing(GrammarMatcher(self._pool, grammar)) as matcher:
            while not matcher.poll():
                if abandoned and abandoned.is_set():
                    raise AbandonedError
                wait_for_any([matcher], _POLL_SECONDS)
        if isinstance(matcher.error, OptionError):
            return _Problem(type(matcher.error), str(matcher.error))
        if matcher.error:
            raise matcher.error
        return None

    def _fetch_vocabulary(self, end_tokens: tuple[int, ...]) -> messages.Vocabulary:
        with closing(self._pool.fork(end_tokens)) as connection:
            connection.send(messages.VocabularyQuery())
            while not (reply := connection.receive()):
                GrammarConnection.wait_for_any([connection], _POLL_SECONDS)
        if isinstance(reply, messages.Vocabulary):
            return reply
        if isinstance(reply, messages.GrammarRefusal):
            raise OptionError(reply.message)
        raise ForedraftError("the process that lists the tokens was killed, or could not start")
