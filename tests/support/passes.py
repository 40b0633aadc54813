"""Runs texts through a Model, with the cache that the engine would give them."""

import numpy as np

from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.records import PREFILL_ROWS


def new_cache(model, pools=None):
    return SequenceCache(pools or CachePools(model), 0)


def next_segment(cache, tokens, num_logits=None):
    """Continues the committed text. Once the segment has run, call `end_pass`."""
    cache.reserve(cache.length + len(tokens))
    wanted = len(tokens) if num_logits is None else num_logits
    return cache.segment(cache.length, tokens, [], wanted)


def end_pass(cache, segment):
    cache.end_pass(segment.start + len(segment.tokens) - len(segment.parents), None)


def extend(model, cache, tokens, chunk=PREFILL_ROWS):
    """Commits the tokens, and returns a row of logits for each, as a NumPy array."""
    rows = []
    for first in range(0, len(tokens), chunk):
        segment = next_segment(cache, tokens[first : first + chunk])
        logits = model.run([segment]).rows
        rows.append(logits if isinstance(logits, np.ndarray) else logits.float().cpu().numpy())
        end_pass(cache, segment)
    return np.vstack(rows)


def one_pass(model, tokens):
    """The logits for every token of a text. A text longer than a prefill chunk takes several."""
    return extend(model, new_cache(model), tokens)
