"""Checks indices on the host, because a bad one breaks CUDA until the process ends."""

from collections.abc import Sequence

from foredraft._backends.torch.padded_batch import first_in_window, tree_start_of
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.interfaces import Model
from foredraft._core.records import NO_PAGE, Segment


def check_segment(segment: Segment, model: Model) -> None:
    end, groups = segment.start + len(segment.tokens), model.cache_groups
    entries = enumerate(segment.parents, tree_start_of(segment))
    if not segment.tokens:
        raise ValueError("a segment has no tokens")
    if segment.start < 0 or end > len(segment.pages) * PAGE_SIZE:
        raise ValueError("a segment runs past its pages")
    if not 0 <= segment.num_logits <= len(segment.tokens):
        raise ValueError("a segment asks for the logits of more rows than it has")
    if not all(0 <= parent < entry for entry, parent in entries):
        raise ValueError("a parent must come before its child")
    _check_range("token", segment.tokens, model.vocabulary)
    _check_range("page", segment.pages, model.page_count)
    if groups.window:
        if end > len(segment.window_pages) * PAGE_SIZE:
            raise ValueError("a segment runs past its window pages")
        first, last = first_in_window(segment, groups.window) // PAGE_SIZE, (end - 1) // PAGE_SIZE
        _check_range("window page", segment.window_pages[first : last + 1], groups.window_pages)
    if groups.state_slots:
        _check_state_plan(segment, groups)


def check_move(
    pages: Sequence[int],
    moves: Sequence[tuple[int, int]],
    window_pages: Sequence[int],
    model: Model,
) -> None:
    groups = model.cache_groups
    indices = [entry // PAGE_SIZE for move in moves for entry in move]
    held = min(len(pages), len(window_pages)) if groups.window else len(pages)
    if not all(0 <= index < held for index in indices):
        raise ValueError("a move must stay within its sequence")
    _check_range("page", pages, model.page_count)
    if groups.window:
        _check_range("window page", [window_pages[i] for i in indices], groups.window_pages)


def _check_state_plan(segment: Segment, groups: CacheGroups) -> None:
    plan, tree_start = segment.state, tree_start_of(segment)
    if not 0 <= plan.length <= min(segment.start, tree_start):
        raise ValueError("a state must come before its segment's rows and tree")
    if min(segment.parents, default=tree_start) < tree_start - 1:
        raise ValueError("a tree on recurrent layers must start from the entry before it")
    new_nodes = min(len(segment.tokens), len(segment.parents))
    if len(plan.log) != segment.start - plan.length + new_nodes:
        raise ValueError("a segment has the wrong number of log rows")
    previous = plan.length
    for length, slot in plan.saves:
        if not previous < length <= tree_start:
            raise ValueError("saved states must be in order, after the source and before the tree")
        if slot == plan.source:
            raise ValueError("a state cannot be saved to its source slot")
        previous = length
    sources = [] if plan.source == NO_PAGE and not plan.length else [plan.source]
    _check_range("state slot", sources + [slot for _, slot in plan.saves], groups.state_slots)
    _check_range("log row", plan.log, groups.log_rows)


def _check_range(what: str, indices: Sequence[int], count: int) -> None:
    if len(indices) and (min(indices) < 0 or max(indices) >= count):
        raise ValueError(f"{what} out of range")
