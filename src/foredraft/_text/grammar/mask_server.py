"""A grammar process: it compiles one grammar, and then answers queries for masks."""

import resource
import signal
import socket
import sys
from collections.abc import Iterator
from itertools import takewhile

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from foredraft._text.grammar import messages
from foredraft._text.grammar.messages import Compile, MaskQuery

# llguidance's limits on the work for one mask count only the lexer states that are new, so earlier
# drafts and requests would decide whether a mask passes. They are lifted here, and the limits on
# the process's CPU time and memory apply instead.
_LIMITS = LLParserLimits(
    step_lexer_fuel=2**60,
    step_max_items=2**60,
    max_lexer_states=2**30,
    verbose_errors=False,  # Verbose errors would quote the user's answer.
)
_STACK_BYTES = 4 << 20
_TOKENS_PER_STEP = 8  # A new process catches up on a long answer in steps of this size.

# A process is slow once it has used up its credit of CPU time. Each step adds to the credit.
SLOW_SIGNAL = signal.SIGVTALRM
_MOST_CREDIT_SECONDS = 0.04
_STEP_CREDIT_SECONDS = 0.001


def serve(connection: socket.socket, table: LLTokenizer) -> None:
    queries = _read_queries(connection)
    first = next(queries)
    if not isinstance(first, Compile):
        connection.sendall(messages.framed(_vocabulary(table)))
        return
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    if sys.platform == "linux":  # Other systems do not enforce this limit.
        _lower_limit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + first.memory_bytes)
    parser = _GrammarParser(table, first)
    for query in queries:
        assert isinstance(query, MaskQuery)
        connection.sendall(messages.framed(parser.answer(query)))


class _GrammarParser:
    """To go back it copies an earlier matcher, and never calls llguidance's `rollback`.

    A matcher reuses its last mask while its lexer state and its number of lexemes stay the same,
    and a rollback does not clear that mask. One branch of a draft would then get another's.
    """

    def __init__(self, table: LLTokenizer, settings: Compile) -> None:
        self._cpu_seconds = settings.cpu_seconds
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CREDIT_SECONDS)
        self._begin_step()
        source = LLMatcher.grammar_from_lark(settings.lark)
        self._start = LLMatcher(table, source, log_level=0, limits=_LIMITS)
        self._matcher = self._start.deep_copy()
        self._read: list[int] = []  # The tokens that `_matcher` has read.
        self._base = self._start.deep_copy()
        self._base_length = 0  # `_base` has read this many of them.

    def answer(self, query: MaskQuery) -> messages.Reply:
        is_allowed = query.keep <= len(self._read) and self._seek(query.keep, query.tokens)
        self._begin_step()
        bits = self._matcher.compute_bitmask() if is_allowed else b""
        if self._matcher.is_error():
            return messages.GrammarRefusal(_explain(self._matcher.get_error()))
        return messages.MaskBits(bits)

    def _seek(self, keep: int, tokens: list[int]) -> bool:
        """Moves the matcher to the end of `tokens`, and returns whether the grammar allows them."""
        ahead = self._read[keep:]
        if tokens[: len(ahead)] != ahead:
            self._go_back_to(keep)
        unread = tokens[len(self._read) - keep :]
        count = self._consume(self._matcher, unread)
        self._read += unread[:count]
        return count == len(unread)

    def _go_back_to(self, length: int) -> None:
        if length < self._base_length:  # Another sequence has taken this process over.
            self._base, self._base_length = self._start.deep_copy(), 0
        self._base_length += self._consume(self._base, self._read[self._base_length : length])
        self._matcher = self._base.deep_copy()
        del self._read[length:]

    def _consume(self, matcher: LLMatcher, tokens: list[int]) -> int:
        """Returns how many of the tokens the grammar allows."""
        for start in range(0, len(tokens), _TOKENS_PER_STEP):
            self._begin_step()
            some = tokens[start : start + _TOKENS_PER_STEP]
            if (count := matcher.try_consume_tokens(some)) < len(some):
                return start + count
        return len(tokens)

    def _begin_step(self) -> None:
        """If the step takes too long, SIGPROF ends the process, even inside llguidance.

        The timers count CPU time, so a busy machine does not refuse more grammars.
        """
        signal.setitimer(signal.ITIMER_PROF, self._cpu_seconds)
        credit = signal.getitimer(signal.ITIMER_VIRTUAL)[0] + _STEP_CREDIT_SECONDS
        signal.setitimer(signal.ITIMER_VIRTUAL, min(credit, _MOST_CREDIT_SECONDS))


def _read_queries(connection: socket.socket) -> Iterator[messages.Query]:
    with connection.makefile("rb") as file:
        while header := file.read(messages.HEADER_BYTES):
            yield messages.QUERIES.decode(file.read(int.from_bytes(header)))


def _vocabulary(table: LLTokenizer) -> messages.Vocabulary:
    ids = range(table.vocab_size)
    token_bytes = [table.decode_bytes([token]) for token in ids]
    return messages.Vocabulary(token_bytes, frozenset(filter(table.is_special_token, ids)))


def _lower_limit(kind: int, limit: int) -> None:
    _, highest = resource.getrlimit(kind)
    limit = limit if highest == resource.RLIM_INFINITY else min(limit, highest)
    resource.setrlimit(kind, (limit, limit))


def _explain(error: str) -> str:
    """llguidance's message, without its quotation of the Lark rules, which the user never saw."""
    lines = takewhile(lambda line: " | " not in line[:8], error.splitlines())
    words = " ".join(line.strip() for line in lines).removesuffix(" <non-verbose/>")
    if words.startswith("at "):
        words = words.partition(": ")[2]
    words = "no text fits it" if words.startswith("NoExtension") else words
    return f"the schema or regex cannot be enforced: {words[:400]}"
