"""No pass has more rows of logits than the memory budget allows, and no answer changes."""

import pytest
from support.engines import assert_accepted_and_rejected, engine_of, essence

from foredraft import LLM, SamplingParams, Speculation


@pytest.mark.parametrize("limit", [200, 70])
def test_drafts_and_scored_prompts_share_the_budget_of_rows(target, draft, limit):
    prompts = [[5 + index] * (300 if index % 8 == 0 else 3) for index in range(64)]
    params = [
        SamplingParams(max_tokens=8, ignore_eos=True, prompt_logprobs=1 if len(each) > 3 else None)
        for each in prompts
    ]
    with LLM(target, draft=draft, speculation=Speculation("chain", draft_tokens=64)) as llm:
        engine, rows = engine_of(llm), []
        assert engine.scheduler._logit_rows == llm._service.budget.logit_rows < 64 * 65
        engine.scheduler._logit_rows = limit
        run = engine.model.run
        engine.model.run = lambda batch: rows.append(sum(s.num_logits for s in batch)) or run(batch)
        completions = llm.generate(prompts, params)
    assert limit - 64 < max(rows) <= limit
    assert_accepted_and_rejected(completions)
    with LLM(target, speculation="off") as plain:
        assert list(map(essence, completions)) == list(
            map(essence, plain.generate(prompts, params))
        )
