"""A head that is fitted to its target gets, in the engine, the acceptance that its reference does.

Each head learns a few of its target's answers by heart. It stops before it knows them all, so
drafts are rejected at every depth, and a small fault in its inputs changes what is accepted.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.checkpoints import VOCABULARY
from support.engines import engine_of, essence
from support.families import TOKENS
from support.head_references import (
    DEPTH,
    as_tensors,
    head_logits,
    load_target,
    run_target,
    true_paths,
)
from support.head_rounds import late_rope, open_plain, open_with_head, record_rounds
from support.heads import HEADS, Head, make_head
from torch import Tensor
from torch.nn.functional import linear, pad

from foredraft import SamplingParams
from foredraft._backends.torch.noise import gumbel, noise_key
from foredraft._models.heads.base import HeadConfig
from foredraft._models.heads.dflash import DFlashConfig
from foredraft._models.transformer import FINAL_STATE, Taps

FITTED = {
    "mtp": replace(HEADS["mtp"], target="qwen3_5_varied"),
    "assistant": replace(HEADS["assistant"], target="gemma4_varied"),
} | {name: HEADS[name] for name in ("eagle3", "dflash", "dspark", "dflash2", "medusa")}

PROMPT_LENGTH, ANSWER_LENGTH = 6, 36
PROMPTS = [TOKENS[start : start + PROMPT_LENGTH] for start in (0, 10, 20, 30)]
# After these rows, the answer has a token to start a draft and three to check it with.
ROWS = slice(PROMPT_LENGTH - 1, PROMPT_LENGTH + ANSWER_LENGTH - DEPTH - 1)
LEARNT_SHARE = 0.75  # A fit ends when this share of the tokens that the head can score is right.
TEMPERATURE = 1.3
NEAR_TIE = 0.05  # Rounding may decide between two scores that are this close.


def params_of(seed, temperature):
    return SamplingParams(
        temperature=temperature, seed=seed, max_tokens=ANSWER_LENGTH, ignore_eos=True, logprobs=2
    )


@dataclass(frozen=True)
class Fitted:
    head: Head
    target: Path
    folder: Path
    temperature: float
    answers: list  # Written with no drafts. Each one's seed is its index.
    texts: Tensor
    logits: Tensor  # The reference's, along the texts.


def upcoming(values):
    """Turns [text, position, ...] into [text, row, depth, ...], for the tokens that rows draft."""
    ahead = pad(values, (0, 0) * (values.dim() - 2) + (0, DEPTH + 1))[:, 2:]
    return ahead.unfold(1, DEPTH, 1).movedim(-1, 2)


def noise_of(texts, temperature):
    """What sampling adds to the logits of each drafted token, as [text, row, depth, vocabulary]."""
    count, length = texts.shape
    keys = [[noise_key(seed, position) for position in range(length)] for seed in range(count)]
    return upcoming(temperature * gumbel(torch.tensor(keys)[..., None], torch.arange(VOCABULARY)))


def leads_of(scores, texts):
    """By how much each right token beats the best wrong one."""
    truth = upcoming(texts)[..., None]
    return scores.gather(-1, truth)[..., 0] - scores.scatter(-1, truth, -torch.inf).amax(-1)


def fit(head, target, texts, temperature):
    """Returns the weights, and their logits along the texts.

    Above temperature 0 the head learns the target's probabilities, and not the sampled tokens. So
    it can draft those only with the target's noise.
    """
    run, paths, noise = run_target(target, texts), true_paths(texts), noise_of(texts, temperature)
    if temperature:
        before_each_token = run.hidden_states[-1].roll(1, dims=1)
        labels = upcoming((linear(before_each_token, run.output) / temperature).softmax(-1))
    else:
        labels = upcoming(torch.eye(VOCABULARY)[texts])
    weights = as_tensors(head.weights())
    # With trained pair scores or convolutions, a head could learn a text from its tokens alone.
    matrices = [
        each.requires_grad_()
        for name, each in weights.items()
        if each.dim() == 2 and not re.search("markov|selector|conv", name)
    ]
    optimizer = torch.optim.Adam(matrices, lr=0.01 if temperature else 0.004)
    for _ in range(300):
        logits = head_logits(head, weights, run, paths, prunes=False)
        leads = leads_of(logits.detach() + noise, texts)[:, ROWS]
        if (leads > 0).sum() > LEARNT_SHARE * leads.isfinite().sum():
            weights = {name: each.detach() for name, each in weights.items()}
            return weights, head_logits(head, weights, run, paths)
        logprobs = (logits / (temperature or 1)).log_softmax(-1).nan_to_num(neginf=0)
        optimizer.zero_grad()
        (-labels * logprobs)[:, ROWS].sum().backward()
        optimizer.step()
    raise AssertionError("the head did not learn the texts")


@pytest.fixture(scope="module")
def fitted(tiny_target, tmp_path_factory):
    @cache
    def plain_answers(target, temperature):
        with open_plain(target) as llm:
            return llm.generate(PROMPTS, [params_of(i, temperature) for i in range(len(PROMPTS))])

    @cache
    def fitted_head(name, temperature=0):
        head = FITTED[name]
        target = tiny_target(head.target)
        answers = plain_answers(target, temperature)
        texts = torch.tensor([each.prompt_token_ids + each.token_ids for each in answers])
        weights, logits = fit(head, target, texts, temperature)
        arrays = {key: each.numpy() for key, each in weights.items()}
        folder = make_head(tmp_path_factory.mktemp(name) / "head", head, target, arrays)
        return Fitted(head, target, folder, temperature, answers, texts, logits)

    return fitted_head


def open_engine(case):
    return open_with_head(case.head, case.target, case.folder)


def accepted_in_engine(case, open_llm=open_engine):
    """Maps (text, row) to the number of tokens accepted in the round after that row.

    Even an engine with a faulty head must give the tokens and logprobs of one with no drafts.
    """
    accepted = {}
    with open_llm(case) as llm:
        rounds = record_rounds(llm)
        for index, (prompt, plain) in enumerate(zip(PROMPTS, case.answers, strict=True)):
            rounds.clear()
            [answer] = llm.generate([prompt], params_of(index, case.temperature))
            assert essence(answer) == essence(plain)
            text = prompt + answer.token_ids
            counts = {(index, each.row): each.accepted(text) for each in rounds}
            # The last rounds have shorter drafts, and are not recorded.
            assert 0 <= answer.stats.accepted - sum(counts.values()) < DEPTH
            accepted |= counts
    return accepted


def assert_as_predicted(accepted, case, noise=None):
    noise = noise_of(case.texts, case.temperature) if noise is None else noise
    leads = leads_of(case.logits + noise, case.texts)
    # The two bounds differ only where the reference has a near tie.
    fewest, most = ((leads > limit).cumprod(-1).sum(-1) for limit in (NEAR_TIE, -NEAR_TIE))
    wrong = [at for at, count in accepted.items() if not fewest[at] <= count <= most[at]]
    # DFlash2 may also have a near tie for its last candidate, which the leads do not show.
    allowed = 1 if case.head == FITTED["dflash2"] else 0
    assert len(wrong) <= allowed, f"the rounds {wrong} differ from the prediction"
    assert sum(fewest[at] != most[at] for at in accepted) < len(accepted) / 4


def assert_often_accepted_and_sometimes_rejected(accepted):
    counts = list(accepted.values())
    assert sum(counts) > 0.7 * len(counts)
    assert {0, DEPTH} < set(counts)


@pytest.mark.parametrize("name", FITTED)
def test_a_fitted_head_gets_the_predicted_acceptance_and_changes_no_bit(name, fitted):
    accepted = accepted_in_engine(fitted(name))
    assert_as_predicted(accepted, fitted(name))
    assert_often_accepted_and_sometimes_rejected(accepted)


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
def test_a_reduced_vocabulary_shares_the_targets_noise_above_temperature_0(name, fitted):
    case = fitted(name, TEMPERATURE)
    accepted = accepted_in_engine(case)
    assert_as_predicted(accepted, case)
    assert_often_accepted_and_sometimes_rejected(accepted)

    # The engine could not pass if it drew a token's noise by its row in the reduced table.
    noise, tokens = noise_of(case.texts, TEMPERATURE), torch.tensor(case.head.draft_tokens)
    by_row = noise.index_copy(3, tokens, noise[..., : len(tokens)])
    with pytest.raises(AssertionError, match="differ from the prediction"):
        assert_as_predicted(accepted, case, by_row)


@contextmanager
def first_tap_one_layer_early(case):
    layers = load_target(case.target).config.num_hidden_layers

    def taps(config):
        first, *others = config.tapped_layers
        return Taps(((layers if first == FINAL_STATE else first) - 1, *others), every_row=True)

    with mock.patch.object(HeadConfig, "taps", property(taps)), open_engine(case) as llm:
        yield llm


@contextmanager
def features_one_position_early(case):
    with open_engine(case) as llm:
        head = engine_of(llm).model.head
        read = head.read_features

        def read_earlier(pages, entries):
            shift = min(entries.start, 1)  # No feature comes before the prompt's.
            return read(pages, range(entries.start - shift, entries.stop - shift))

        head.read_features = read_earlier
        yield llm


@contextmanager
def rope_one_position_late(case):
    with late_rope(), open_engine(case) as llm:
        yield llm


@contextmanager
def context_one_position_late(case):
    write_context = late_rope()(DFlashConfig.write_context)
    with mock.patch.object(DFlashConfig, "write_context", write_context), open_engine(case) as llm:
        yield llm


# Medusa has no rope. In MTP and EAGLE-3, one offset for all rows would change nothing.
FAULTS = [
    *((name, first_tap_one_layer_early) for name in FITTED),
    *((name, features_one_position_early) for name in FITTED),
    *((name, context_one_position_late) for name in ("dflash", "dspark", "dflash2")),
    ("assistant", rope_one_position_late),
]


@pytest.mark.parametrize(("name", "open_faulty"), FAULTS)
def test_the_prediction_fails_if_a_layer_or_a_position_is_off_by_one(name, open_faulty, fitted):
    accepted = accepted_in_engine(fitted(name), open_faulty)
    with pytest.raises(AssertionError, match="differ from the prediction"):
        assert_as_predicted(accepted, fitted(name))
