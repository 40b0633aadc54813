"""Answers one record, under the command's flags and the record's own settings."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from foredraft._api.prompt_record import PromptRecord
from foredraft._cli.flags import OptionValues
from foredraft._types.errors import OptionError
from foredraft._types.options import ReasoningEffort, SamplingParams
from foredraft._types.results import Completion, Piece

if TYPE_CHECKING:
    from collections.abc import Iterator

    from foredraft._api.llm import LLM

_ANSWER_RULES = ("json_schema", "regex")


class RecordAnswer(NamedTuple):
    fields: dict[str, Any]  # What its line of JSON says.
    completions: list[Completion]  # Only a request in OpenAI's form can ask for several.
    pieces: list[Piece]  # Empty unless they were asked for.


class _Prepared(NamedTuple):
    record: PromptRecord
    params: SamplingParams
    effort: ReasoningEffort | None


@dataclass(frozen=True)
class Defaults:
    """What the command's flags say of every record. A record's own keys come first."""

    sampling: OptionValues
    raw: bool
    system: str | None
    reasoning_effort: ReasoningEffort | None

    def stream(self, llm: "LLM", record: PromptRecord) -> "Iterator[Piece]":
        """Validates the record at once. Generation starts at the first `next`."""
        record, params, effort = self._prepare(record)
        return record.stream(llm, params, raw=self.raw, effort=effort)

    def answer(self, llm: "LLM", record: PromptRecord, *, with_pieces: bool) -> RecordAnswer:
        pieces: list[Piece] = []
        if record.is_openai_request:
            from foredraft._cli.batch.openai_form import answer_request

            with record.errors_located():
                fields, completions = answer_request(llm._service, record, self)
            return RecordAnswer(fields, completions, pieces)
        if with_pieces:
            stream = self.stream(llm, record)
            with record.errors_located():
                if record.settings().keys() & {"logprobs", "prompt_logprobs"}:
                    raise OptionError("log-probabilities are printed only with --json")
                pieces = list(stream)
            completions = [piece.completion for piece in pieces if piece.completion]
        else:  # A stream would wake this thread in every round, and take a core from the kernels.
            record, params, effort = self._prepare(record)
            with record.errors_located():
                if self.raw:
                    completions = llm.generate(record.text, params)
                else:
                    completions = llm.chat(record.messages, params, reasoning_effort=effort)
        return RecordAnswer(completion_fields(completions[0]), completions, pieces)

    def _prepare(self, record: PromptRecord) -> _Prepared:
        with record.errors_located():
            own = record.settings()
            effort = own.pop("reasoning_effort", self.reasoning_effort)
            if self.raw and (record.system or effort):
                name = "system" if record.system else "reasoning_effort"
                raise OptionError(f"{name} acts through the chat template, so not with --raw")
            shared = self.sampling
            if not own.keys().isdisjoint(_ANSWER_RULES):  # An answer can have only one rule.
                shared = {name: shared[name] for name in shared if name not in _ANSWER_RULES}
            params = SamplingParams(**shared | own)
        if self.system and not has_system_message(record.messages):
            record = replace(record, system=self.system)
        return _Prepared(record, params, effort)


def has_system_message(messages: Any) -> bool:
    roles = [each.get("role") for each in messages if isinstance(each, dict)]
    return "system" in roles or "developer" in roles


def completion_fields(completion: Completion) -> dict[str, Any]:
    fields = asdict(completion)
    for name in ("tokens_per_round", "acceptance_rate", "hit_rate"):
        fields["stats"][name] = getattr(completion.stats, name)
    return fields


def result_of(
    record: PromptRecord, answer: RecordAnswer, reserved: tuple[str, ...]
) -> dict[str, Any]:
    """Joins the record's labels and its other keys to the answer."""
    labels = {"id": record.id, "index": record.index, "question_id": record.question_id}
    extras, taken = {}, {*labels, *answer.fields, *reserved}
    for key, value in record.extras.items():
        name = key
        while name in taken or (name != key and name in record.fields):
            name = f"input_{name}"
        taken.add(name)
        extras[name] = value
    return labels | extras | answer.fields
