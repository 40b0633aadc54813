"""The family that docs/contributing.md shows works as written, once it is in the table."""

import re
from pathlib import Path

import pytest
from support.backends import PLACES
from support.engines import load_model
from support.families import SMALL, TOKENS, make
from support.kernels import relative_error
from support.passes import one_pass

from foredraft import ForedraftError
from foredraft._checkpoint.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "contributing.md"


@pytest.mark.parametrize(
    ("way", "settings", "tolerance"),
    [("native", {}, 3e-3), ("torch", {}, 1e-4), ("torch", {"attention_out_bias": True}, 1e-4)],
)
def test_one_entry_makes_it_match_transformers(tmp_path, monkeypatch, way, settings, tolerance):
    folder = tmp_path / "model"
    expected = make(folder, SMALL["qwen3"] | {"model_type": "seed_oss"} | settings, TOKENS)
    with pytest.raises(ForedraftError, match="architecture 'seed_oss'"):
        load_model(folder)

    section, names = PAGE.read_text().partition("## Adding a family")[2], {}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], names)
    monkeypatch.setitem(FAMILIES, "seed_oss", names["SEED_OSS"])
    model = load_model(folder, place=PLACES[way])
    assert relative_error(one_pass(model, TOKENS), expected) < tolerance
