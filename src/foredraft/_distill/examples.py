"""Turns prompts into training examples: an answer, and the target's top-k logprobs along it."""

import hashlib
import heapq
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft._api.llm import LLM
from foredraft._api.prompt_record import PromptRecord
from foredraft._distill.clock import StageTimer
from foredraft._distill.folder import Recipe, save_tensors, stored_tensors
from foredraft._text.chat.messages import normalise
from foredraft._text.chat.renderer import ChatOptions, ChatRenderer
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ContextError, OptionError
from foredraft._types.options import SamplingParams

_log = logging.getLogger("foredraft")

FEWEST_PROMPTS = 20
_MOST_PROMPTS = 20_000  # A larger file is sampled, so that memory does not grow with it.
_TOP_K = 16
_IN_FLIGHT = 32  # The target answers this many prompts at a time.
_SUBMIT_UNTIL = 0.95  # After this fraction of the stage, a new answer might not finish in time.


class Example(NamedTuple):
    tokens: Tensor  # The prompt, then the answer.
    top_tokens: Tensor  # [answer tokens, k], with the likeliest token first.
    top_logprobs: Tensor

    @classmethod
    def load(cls, path: Path) -> "Example":
        with stored_tensors(path, type(None)) as (file, _):
            return cls(*map(file.get_tensor, cls._fields))


def sample(records: Iterable[PromptRecord]) -> tuple[list[PromptRecord], str]:
    """Returns the distinct prompts, and a digest that identifies them.

    They are ordered by hash, which shuffles a sorted file in the same way on every run.
    """
    heap: list[tuple[int, PromptRecord]] = []
    keys: set[int] = set()
    for record in map(_split_off_answer, records):
        # Release 0.1.0 ignored `system`, and the folders that it began must still resume.
        if (key := _hash(record.prompt_messages)) not in keys:
            keys.add(key)
            heapq.heappush(heap, (key, record))
            if len(heap) > _MOST_PROMPTS:
                keys.remove(heapq.heappop(heap)[0])
    if len(heap) < FEWEST_PROMPTS:
        raise OptionError(
            f"there are {len(heap)} different prompts, and distilling needs {FEWEST_PROMPTS}; "
            "a few hundred do much better"
        )
    heap.sort()
    return [record for _, record in heap], f"{_hash([(key, r.answer) for key, r in heap]):032x}"


def is_held_out(number: int) -> bool:
    """Every tenth prompt, up to a hundred of them, is kept out of training for evaluation."""
    return number % 10 == 0 and number < 1000


def answered(folder: Path) -> list[int]:
    """Returns the numbers of the prompts whose examples are stored in `folder`."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def are_enough(folder: Path) -> bool:
    numbers = answered(folder)
    return len(numbers) >= FEWEST_PROMPTS and any(map(is_held_out, numbers))


def encode(
    record: PromptRecord, tokenizer: Tokenizer, recipe: Recipe
) -> tuple[list[int], list[int]]:
    """Returns the token ids of the prompt, and of the record's own answer if it has one."""
    with record.errors_located():
        if recipe.raw:
            prompt = tokenizer.encode(record.text)
        else:
            rendered = ChatRenderer(tokenizer).render(record.messages, ChatOptions())
            prompt = tokenizer.encode_rendered(rendered.text)
    with replace(record, location=f"{record.location}, in the answer").errors_located():
        return prompt, tokenizer.encode_rendered(record.answer or "")[: recipe.max_tokens]


def answer_all(
    llm: LLM,
    tokenizer: Tokenizer,
    recipe: Recipe,
    records: list[PromptRecord],
    folder: Path,
    stage: StageTimer,
) -> int:
    """Stores the examples that `folder` lacks, until the stage ends, and then closes the LLM.

    Returns the number of prompts that were left out as too long.
    """
    done, too_long = set(answered(folder)), []

    def answer(number: int) -> None:
        record = records[number]
        try:
            example = _example(llm, *encode(record, tokenizer, recipe), recipe.max_tokens)
        except ContextError:
            _log.warning("Leaving out %s, which overflows the context", record.location)
            too_long.append(number)
        else:
            save_tensors(folder / str(number), example._asdict())

    waiting = (number for number in range(len(records)) if number not in done)
    # The LLM closes before the pool, which ends the requests that the pool waits for.
    with ThreadPoolExecutor(_IN_FLIGHT) as pool, llm:
        for count, _ in enumerate(_run_in_time(pool, answer, waiting, stage), len(done) + 1):
            stage.advance(count / len(records), f"{count} answers")
    return len(too_long)


def _run_in_time(
    pool: ThreadPoolExecutor, task: Callable[[int], None], numbers: Iterator[int], stage: StageTimer
) -> Iterator[None]:
    """Runs tasks until they or the stage's time run out. Yields once for each that finishes."""
    running: set[Future[None]] = set()
    while stage.seconds_left > 0:
        while len(running) < _IN_FLIGHT and stage.elapsed_fraction < _SUBMIT_UNTIL:
            if (number := next(numbers, None)) is None:
                break
            running.add(pool.submit(task, number))
        if not running:
            return
        finished, running = wait(running, stage.seconds_left, FIRST_COMPLETED)
        for each in finished:
            yield each.result()


def _example(llm: LLM, prompt: list[int], given: list[int], max_tokens: int) -> Example:
    if given:
        [scored] = llm.generate(
            [prompt + given], SamplingParams(max_tokens=1, prompt_logprobs=_TOP_K)
        )
        logprobs = [each for each in (scored.prompt_logprobs or [])[len(prompt) :] if each]
    else:
        params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=_TOP_K)
        logprobs = llm.generate([prompt], params)[0].logprobs or []
    return Example(
        torch.tensor(prompt + [each.token_id for each in logprobs], dtype=torch.int32),
        torch.tensor([list(each.top) for each in logprobs], dtype=torch.int32),
        torch.tensor([list(each.top.values()) for each in logprobs], dtype=torch.float32),
    )


def _split_off_answer(record: PromptRecord) -> PromptRecord:
    """Makes a conversation's final assistant message the record's answer."""
    *earlier, last = record.prompt_messages
    if not earlier or last["role"] != "assistant":
        return record
    [answer] = normalise([last], knows_developer=True)
    return replace(record, content=earlier, answer=answer["content"])


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:16])
