"""The names by which a client may ask for the model."""

from pathlib import Path

import pytest
from support.commands import served
from support.gguf_files import convert

from foredraft._server.model_names import ModelNames

HELLO = [{"role": "user", "content": "hello"}]
SHORT = "tiny-1.5-F32"


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("models/a-1.5-Q4_0.gguf", ["a-1.5-Q4_0", "a-1.5-Q4_0.gguf"]),
        ("~/models/B.GGUF", ["B", "B.GGUF"]),
        ("models/c-00002-of-00003.gguf", ["c", "c-00002-of-00003", "c-00002-of-00003.gguf"]),
        ("models/d-1.5", ["d-1.5"]),
        ("e.gguf", ["e"]),
    ],
)
def test_a_file_is_named_by_its_stem_and_not_by_a_links_target(
    tmp_path, monkeypatch, model, others
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("models").mkdir()
    Path("blob").touch()
    Path(model).expanduser().symlink_to(tmp_path / "blob")
    names = ModelNames.of(model, None)
    assert (names.listed, names.accepted) == ([model, others[0]], [model, *others])


@pytest.mark.parametrize("model", ["../a-1.5", "../a-1.5/", ".", "inner/.."])
def test_a_folder_is_named_by_its_last_component(tmp_path, monkeypatch, model):
    (tmp_path / "a-1.5/inner").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a-1.5")
    assert ModelNames.of(model, None).accepted == [model, "a-1.5"]


def test_there_is_one_name_if_it_is_given_or_short_or_on_the_hub(target, monkeypatch):
    monkeypatch.chdir(target.parent)
    assert ModelNames.of(str(target), "mine").accepted == ["mine"]
    assert ModelNames.of(target.name, None).listed == [target.name]
    assert ModelNames.of("owner/name:file.gguf", None).accepted == ["owner/name:file.gguf"]


@pytest.fixture(scope="module")
def split(target, tmp_path_factory):
    return convert(target, tmp_path_factory.mktemp("split") / f"{SHORT}.gguf", parts=3)


@pytest.fixture(scope="module")
def http(split):
    with served(split, "--speculation", "off", "--threads", 1, name=None) as server:
        yield server.http


def test_the_list_has_the_model_as_typed_and_then_its_short_name(http, split):
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == [str(split), SHORT]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
    ],
)
def test_a_response_has_the_name_that_was_asked_for(http, split, route, body):
    for name in (str(split), SHORT, split.stem, split.name):
        assert http.post(route, json=body | {"model": name}).json()["model"] == name
    assert http.post(route, json=body).json()["model"] == str(split)


def test_the_other_routes_take_every_name(http, split):
    for name in (str(split), SHORT, split.stem, split.name):
        assert http.get(f"/v1/models/{name}").json()["id"] == name
        assert http.post("/tokenize", json={"model": name, "prompt": "a"}).is_success


def test_an_unknown_model_is_told_the_short_name(http):
    response = http.post("/v1/completions", json={"model": "tiny", "prompt": "a"})
    assert response.status_code == 404
    assert f"has the model {SHORT}, and not 'tiny'" in response.json()["error"]["message"]
