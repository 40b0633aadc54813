"""A trimmed vocabulary scores its tokens as the whole one does, and follows the text."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support.checkpoints import VOCABULARY, random_checkpoint
from support.engines import draft_model_of, drafted_tokens, essence

from foredraft import LLM, SamplingParams, Speculation
from foredraft._backends.backend import Placement, open_backend
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Segment
from foredraft._drafters import vocabulary
from foredraft._drafters.vocabulary import TrimmedVocabulary
from foredraft._runtime import trimming
from foredraft._runtime.config import resolve_config
from foredraft._runtime.trimming import TRIMMED_TOKENS, trimmed
from foredraft._types.options import EngineOptions

SIZE = 41  # It ends inside a panel.


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(
    ("dtype", "place"),
    [
        ("f32", Placement()),
        ("f16", Placement()),
        ("bf16", Placement()),
        ("bf16", Placement(quantize="int8")),
        ("f32", Placement("torch")),
    ],
)
def test_it_gives_the_whole_layers_logits_under_the_same_ids(tmp_path, dtype, place, cap):
    checkpoint = read_checkpoint(open_source(str(random_checkpoint(tmp_path, dtype=dtype))))

    def load(**changes):
        config = replace(checkpoint.config, logit_cap=cap, logit_scale=0.5, **changes)
        return open_backend(place, 1).load(replace(checkpoint, config=config), 128)

    batch = [Segment([0, 1, 2], 0, list(range(3, 73)), num_logits=70)]
    whole, model = np.asarray(load().run(batch).rows), load(trimmed_vocabulary=SIZE)
    tokens = np.arange(SIZE)
    for places, new in (([], []), ([40, 3, 31], [VOCABULARY - 1, 64, 50]), ([3], [40])):
        if places:
            model.swap_tokens(places, new)
        tokens[places] = new
        expected = np.full_like(whole, -np.inf)
        expected[:, tokens] = whole[:, tokens]
        tolerance = 0 if place.backend == "native" else 1e-5
        np.testing.assert_allclose(model.run(batch).rows, expected, rtol=0, atol=tolerance)


def test_the_least_recently_used_token_makes_way():
    network = mock.Mock(vocabulary=100)
    held = TrimmedVocabulary(network, 4)
    held.add([3, 50, 1, 60, 100])
    assert [token for token in range(101) if token in held] == [1, 3, 50, 60]
    held.add([70, 80])
    for _ in range(2):
        held.apply()
    network.swap_tokens.assert_called_once_with([2, 0, 3], [80, 60, 70])


def test_only_a_draft_with_a_large_output_layer_is_trimmed(draft, modern_draft):
    for folder, size in ((draft, None), (modern_draft, TRIMMED_TOKENS)):
        checkpoint = read_checkpoint(open_source(str(folder)))
        assert trimmed(checkpoint, Placement()).config.trimmed_vocabulary == size


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_drafts_follow_a_language_whose_tokens_have_high_ids(modern, modern_draft, temperature):
    """The bias stands for the language. The prompt has none of its tokens."""
    language = dict.fromkeys(range(120_000, 120_024), 30.0)
    params = SamplingParams(temperature=temperature, seed=1, max_tokens=40, logit_bias=language)
    with LLM(modern, speculation="off", threads=1) as llm:
        [expected] = llm.generate([[5, 6, 7]], params)
    chain = Speculation("chain", draft_tokens=2)
    with LLM(modern, draft=modern_draft, speculation=chain, threads=1) as llm:
        held = draft_model_of(llm).trimmed
        assert not any(token in held for token in language)
        [answer] = llm.generate([[5, 6, 7]], params)
        assert all(token in held for token in language)
    assert essence(answer) == essence(expected)
    assert set(answer.token_ids) <= set(language)
    assert answer.stats.accepted > 15


@pytest.mark.parametrize(
    ("rule", "prefix_cache_tokens", "remembers"),
    [("shared-noise", 256, True), ("shared-noise", 0, False), ("ratio", 256, False)],
)
def test_a_finished_request_leaves_its_tokens_only_where_requests_share(
    target, draft, monkeypatch, rule, prefix_cache_tokens, remembers
):
    monkeypatch.setattr(trimming, "TRIMMED_TOKENS", 32)
    monkeypatch.setattr(trimming, "_LEAST_SAVING", 0)
    monkeypatch.setattr(vocabulary, "RUNNERS_UP", 1)
    chain = Speculation("chain", draft_tokens=1, acceptance=rule)
    params = SamplingParams(temperature=0, max_tokens=3, logit_bias={200: 50.0, 5: 25.0})
    options = {"draft": draft, "speculation": chain, "prefix_cache_tokens": prefix_cache_tokens}
    with LLM(target, threads=1, **options) as llm:
        llm.generate([[201, 4]], params)
        drafted = drafted_tokens(llm)
        llm.generate([[4]], replace(params, logit_bias={201: 50.0, 5: 25.0}))
        assert (200 in draft_model_of(llm).trimmed) == remembers
        rows = draft_model_of(llm).model.run([Segment([7], 0, [4])]).rows
    assert np.isfinite(rows[0, 200]) == remembers
    assert drafted == {201}


def test_a_draft_that_never_sees_the_runners_up_is_not_trimmed(target, modern, modern_draft):
    for model, method, size in (
        (modern, "tree", TRIMMED_TOKENS),
        (modern, "ssd", None),
        (target, "tree", None),  # It has another tokenizer.
    ):
        options = EngineOptions(draft=str(modern_draft))
        config = resolve_config(str(model), Speculation(method), options)
        assert config.draft.checkpoint.config.trimmed_vocabulary == size
