"""Each kind of head gives the same logits through the Triton kernels as through the reference."""

import numpy as np
import pytest
from support.backends import PLACES, running, ways
from support.families import TOKENS
from support.heads import HEADS

from foredraft._backends.backend import open_backend
from foredraft._backends.placement import HeadSpec
from foredraft._backends.torch.kernel_choice import KERNELS
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import read_head
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Segment


def head_logits(model):
    """The target reads 11 tokens, which it pads to 16, and the head drafts from their features."""
    head, pages = model.head, [1]
    text = Segment(pages, 0, TOKENS[:11], window_pages=pages)
    model.run([text])
    match head.config.kind:
        case "block":
            head.write_context([text], [head.read_features(pages, range(11))])
            result = head.run([text._replace(start=11, tokens=TOKENS[:4], num_logits=4)], [])
        case "shared":
            last = head.read_features(pages, range(10, 11))
            result = head.run([text._replace(start=10, tokens=[7])], [last])
        case _:
            result = head.run([text], [head.read_features(pages, range(11))])
    return result.logits[0].rows.cpu().numpy()


@pytest.mark.parametrize("way", ways("interpreted", "cuda"))
@pytest.mark.parametrize("name", ["eagle3", "assistant_centroids", "dflash_sliding"])
@pytest.mark.long
def test_a_head_gives_the_references_logits(name, way, tiny_target, tiny_head):
    target = read_checkpoint(open_source(str(tiny_target(HEADS[name].target))))
    head = read_head(open_source(str(tiny_head(name))), target)
    logits = []
    for each in ("torch", way):
        with running(each):
            model = open_backend(PLACES[each], 1).load(target, 128, HeadSpec(head, PLACES[each]))
            assert model.head.kernels == set(KERNELS if each == way else ())
            logits.append(head_logits(model))
    np.testing.assert_allclose(*logits, atol=1e-3, rtol=0)
