"""A round's work does not grow with the tokens that came before it."""

import tracemalloc
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st
from support.engines import load_model

from foredraft import LLM, SamplingParams
from foredraft._core.history import TokenCounter
from foredraft._core.records import Draft
from foredraft._drafters.draft_model import DraftModel
from foredraft._engine.sequence import ScheduledSequence


@given(st.lists(st.lists(st.integers(0, 20))), st.integers(1, 12))
def test_counts_are_the_same_however_the_tokens_arrive(chunks, prompt_length):
    counter, tokens = TokenCounter(prompt_length), []
    for chunk in chunks:
        tokens += chunk
        history, output = counter.history(tokens, []), Counter(tokens[prompt_length:])
        assert list(history.tokens) == sorted(set(tokens))
        assert list(history.counts) == [output[token] for token in history.tokens]


def bytes_allocated_by(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_no_row_and_no_chunk_copies_a_long_history(modern):
    prompt, draft = list(range(5000)) * 20, Draft.chain(range(16))
    with LLM(modern, speculation="off", kv_cache_tokens=len(prompt) + 64) as llm:
        request = llm._service.inputs.make(prompt, SamplingParams())
        [sequence] = llm._service.new_sequences([request], print)
    assert request.sampling.penalises
    tree = DraftModel(load_model(modern)).new_tree(prompt, request.sampling)

    def one_round():
        sequence.tokens.append(7)
        tree.commit([7])
        whole = ScheduledSequence(sequence, len(sequence.tokens), 16)
        return [
            *(whole.sample_request(draft, node, 0) for node in range(16)),
            *(tree.sample_request(tree.root.child(token), 0) for token in range(16)),
            ScheduledSequence(sequence, 90_000, 0).draft_request(),
        ]

    *samples, chunk = one_round()
    assert {sum(sample.history.counts) for sample in samples} == {1}
    assert list(chunk.tokens) == prompt[:90_000]
    assert (chunk.tokens[89_998:], chunk.tokens[-1]) == ([4998, 4999], 4999)
    assert bytes_allocated_by(one_round) < 50_000  # One copy would take 800,000.
