"""Which small model drafts for which large one."""

_SIBLINGS = {
    f"huggingfacetb/smollm2-{size}{variant.lower()}": f"HuggingFaceTB/SmolLM2-135M{variant}"
    for size in ("360m", "1.7b")
    for variant in ("", "-Instruct")
}


def small_sibling(model: str) -> str | None:
    return _SIBLINGS.get(model.lower())
