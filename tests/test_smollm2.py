"""Real checkpoints, against transformers and against plain decoding."""

from contextlib import ExitStack
from functools import partial
from itertools import product
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from support.cases import long_except
from support.engines import assert_accepted_and_rejected, essence, load_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.records import Segment

pytestmark = pytest.mark.real

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIDDLE = "HuggingFaceTB/SmolLM2-360M-Instruct"
CONVERSATIONS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Translate: 你好 😀"}],
]


def reference_logprobs(texts, dtype):
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor(texts)).logits.float().log_softmax(-1).numpy()


@pytest.fixture(scope="module")
def texts():
    """Passages of Python's own documentation."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    names = ["execmodel", "objects", "exceptions", "import"]
    return [tokenizer.encode(topics[name][:4000])[:384] for name in names]


@pytest.fixture(scope="module")
def exact(texts):
    return reference_logprobs(texts, torch.float32)


def test_weights_as_stored_are_as_close_to_float32_as_transformers_bf16(texts, exact):
    model, tokens = load_model(SMALL, threads=2), texts[0]
    rows = model.run([Segment(list(range(12)), 0, tokens, num_logits=len(tokens))]).rows
    ours = np.abs(log_softmax(rows, axis=-1) - exact[0])
    theirs = np.abs(reference_logprobs([tokens], torch.bfloat16)[0] - exact[0])
    print(f"mean error {ours.mean():.4f} against {theirs.mean():.4f}")
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


def test_int8_perplexity_is_within_one_percent_of_float32(texts, exact):
    with LLM(SMALL, quantize="int8") as llm:
        scored = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = np.mean([[each.logprob for each in c.prompt_logprobs[1:]] for c in scored])
    theirs = np.take_along_axis(exact[:, :-1], np.array(texts)[:, 1:, None], -1).mean()
    print(f"perplexity {np.exp(-ours):.3f} against {np.exp(-theirs):.3f}")
    assert np.exp(-ours) == pytest.approx(np.exp(-theirs), rel=0.01)


def test_prompts_and_texts_are_those_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    with LLM(SMALL) as llm:
        completions = llm.chat(CONVERSATIONS, SamplingParams(max_tokens=30))
    for messages, completion in zip(CONVERSATIONS, completions, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert completion.prompt_token_ids == prompt
        assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("quantize", long_except([None, "int8", "int4"], "int8"))
def test_every_method_gives_the_same_ids_and_logprobs(quantize):
    params = [
        SamplingParams(max_tokens=20, logprobs=2),
        SamplingParams(max_tokens=20, logprobs=2, temperature=0.8, top_p=0.95, seed=1),
    ]
    # With a prefix cache, the batch would skip the prefill of prompts that had been run alone.
    open_llm = partial(LLM, MIDDLE, quantize=quantize, prefix_cache_tokens=0)
    # The planner might rightly leave a draft of this size out, so only these are sure to draft.
    fixed = [Speculation(method, draft_tokens=3) for method in ("chain", "auto", "ssd")]
    cases = [*product([Speculation("off"), *fixed], (1, 2)), (Speculation("auto"), 2)]
    expected = None
    with ExitStack() as stack:  # Open engines share their weights.
        for speculation, threads in cases:
            llm = stack.enter_context(open_llm(speculation=speculation, threads=threads))
            alone = [llm.chat(*pair)[0] for pair in zip(CONVERSATIONS, params, strict=True)]
            together = llm.chat(CONVERSATIONS, params)
            expected = expected or list(map(essence, alone))
            assert list(map(essence, alone)) == list(map(essence, together)) == expected
            if speculation in fixed:
                assert_accepted_and_rejected(alone + together)
