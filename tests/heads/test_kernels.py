"""Each kind of head gives the same logits through the Triton kernels as through the reference."""

import numpy as np
import pytest
from support.backends import running, ways
from support.engines import engine_of
from support.families import TOKENS
from support.head_rounds import open_with_head, record_rounds
from support.heads import HEADS

from foredraft import SamplingParams
from foredraft._backends.torch.kernel_choice import KERNELS


@pytest.mark.parametrize("way", ways("interpreted", "cuda"))
@pytest.mark.parametrize("name", ["eagle3", "assistant_centroids", "dflash_sliding"])
def test_a_head_gives_the_references_logits(name, way, tiny_target, tiny_head):
    head, params = HEADS[name], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    logits = []
    for each in ("torch", way):
        with (
            running(each) as options,
            open_with_head(head, tiny_target(head.target), tiny_head(name), "torch") as llm,
        ):
            assert engine_of(llm).model.head._own.kernels == set(KERNELS if each == way else ())
            rounds = record_rounds(llm)
            llm.generate([TOKENS[:11]], params)
        logits.append(np.stack([each.logits for each in rounds]))
    np.testing.assert_allclose(*logits, atol=1e-3, rtol=0)
