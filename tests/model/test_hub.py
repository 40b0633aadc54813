"""Hub names, against a stand-in hub on loopback."""

import gc
import hashlib
import logging
import os
import re
import shutil
import sys
from bisect import bisect_left
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from support.checkpoints import edit_json, random_checkpoint, write_json
from support.commands import assert_refused, http_server, invoke
from support.gguf_files import convert, write
from support.gguf_heads import convert_head
from support.heads import HEADS, make_target

from foredraft import LLM, ForedraftError
from foredraft._backends.backend import Placement, open_backend
from foredraft._backends.native import weights as native_weights
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import read_head
from foredraft._checkpoint.siblings import automatic_drafts
from foredraft._checkpoint.source import open_source
from foredraft._runtime import resources
from foredraft._system import machine
from foredraft._text.tokenizer import Tokenizer

ERRORS = {
    "gated": (403, "GatedRepo"),
    "absent": (401, "RepoNotFound"),
    "v0": (404, "RevisionNotFound"),
}
ABSENT = {"someone/mirrored": (404, ""), "someone/bucket": (403, "")}
HEADER_BYTES = 1 << 16  # The most that reading a small header may fetch.
LARGE = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 16}


def unload_hub_client():
    names = [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def fresh_hub_client(env):
    """huggingface_hub reads its variables on import, so each command must import it anew."""
    originals = unload_hub_client()
    try:
        with (
            mock.patch.dict(os.environ, env, clear=True),
            mock.patch.object(logging.getLogger("huggingface_hub"), "handlers", []),
        ):
            yield
    finally:
        unload_hub_client()
        sys.modules.update(originals)


@pytest.fixture
def hub(copy, tmp_path):
    """Serves `copy` under any name of someone's, and each of `folders` under its own name."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_listing = self.path.startswith("/api/models/")
            parts = self.path.removeprefix("/api/models").partition("?")[0].split("/")
            name = "/".join(parts[1:3])
            folder = server.folders.get(name, copy if parts[1] == "someone" else None)
            if not folder:  # huggingface_hub makes other requests of its own.
                self.send_error(404)
                return b""
            server.requests.append((self.path, self.headers["Authorization"]))
            file = folder.joinpath(*parts[5:])
            if is_listing:
                names = [str(each.relative_to(folder)) for each in folder.rglob("*.*")]
                file = tmp_path / "listing"
                write_json(file, {"id": name, "siblings": [{"rfilename": each} for each in names]})
            status, code = (200, "") if file.is_file() else ABSENT.get(name, (404, "EntryNotFound"))
            for key in (name, *parts[2:5]):
                status, code = server.errors.get(key, (status, code))
            body = file.read_bytes() if status == 200 else b""
            etag, whole = hashlib.sha1(body).hexdigest(), len(body)
            if status == 200 and server.ranges and (span := self.headers["Range"]):
                first, last = map(int, re.findall(r"\d+", span))
                status, body = server.ranges, body[first : last + 1]
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", server.commit)
            self.send_header("ETag", etag)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET" and whole and not is_listing:
                server.sent[name, file.name] += len(body)
                if not self.headers["Range"]:
                    server.downloads.append(file.name)
            return body

        def log_message(self, *arguments):
            """Keeps the server's log out of the command's stderr, which it shares."""

        def do_GET(self):
            with suppress(ConnectionError):  # A client that wants only a header leaves early.
                self.wfile.write(self.do_HEAD())

    def client(**variables):
        hidden = ("HF_", "HUGGING")
        env = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
        env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")} | variables
        return fresh_hub_client(env)

    def generate(name, *arguments, **variables):
        with client(**variables):
            return invoke("generate", name, "hi", "--max-tokens", 9, "--threads", 1, *arguments)

    def weight_bytes(name):
        return sum(
            count
            for (repository, file), count in server.sent.items()
            if repository == name and file.endswith((".safetensors", ".gguf"))
        )

    with http_server(Handler) as server:
        server.downloads, server.requests, server.sent = [], [], Counter()
        server.folders, server.errors, server.commit = {}, dict(ERRORS), "a" * 40
        server.ranges = 206  # The status that answers a range request, or None to ignore ranges.
        server.client, server.generate, server.weight_bytes = client, generate, weight_bytes
        yield server


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model of 7 MB in two shards, and in a GGUF file with Llama 3's rope divisors."""
    folder = random_checkpoint(tmp_path_factory.mktemp("large"), **LARGE)
    divisors = {"rope_freqs.weight": (np.linspace(1, 8, 8, dtype=np.float32), Kind.F32)}
    convert(folder, folder / "large-F32.gguf", extra=divisors)
    (folder / "model.safetensors").unlink()
    return random_checkpoint(folder, shards=2, **LARGE)


def least_memory(*models):
    """Returns the least memory that holds each (folder, quantize), with a short KV cache."""
    footprints = [
        footprint
        for folder, quantize in models
        for footprint in open_backend(Placement(quantize=quantize), 1).footprints(
            read_checkpoint(open_source(str(folder)))
        )
    ]

    def fits(size):
        memory = mock.patch.object(machine, "available_memory", return_value=size)
        with memory, suppress(ForedraftError):
            return resources.size_cache(footprints, 1024, None) > 0
        return False

    return bisect_left(range(1 << 36), True, key=fits)


def test_a_model_downloads_once_and_then_needs_no_network(hub):
    first = hub.generate("someone/tiny")
    assert (first.returncode, bool(first.stdout.strip())) == (0, True)
    assert "model.safetensors" in hub.downloads
    hub.stop()
    second = hub.generate("someone/tiny")
    assert (second.returncode, second.stdout) == (0, first.stdout)
    assert "Cannot ask the hub" not in second.stderr


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, copy):
    edit_json(copy / "config.json", model_type="mamba")
    assert_refused(hub.generate("someone/tiny"), "mamba")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("someone/gated", "accept its terms"),
        ("someone/absent", "check the spelling"),
        ("./no/such/folder", "neither a folder"),
        ("missing.gguf:", "neither a folder"),
        ("~nobody-at-all/model", "neither a folder"),
        ("a prompt by mistake " * 20, "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, name, words):
    done = hub.generate(name)
    assert_refused(done, name, words)
    assert done.stderr.count("\n") == 1


def test_no_network_says_so(hub):
    hub.stop()
    done = hub.generate("someone/tiny")
    assert_refused(done, "cannot be reached")
    assert done.stderr.count("\n") == 1


def test_a_revision_and_a_token_are_sent_and_then_the_commit_is_kept(hub):
    assert hub.generate("someone/tiny@v2", HF_TOKEN="hf_test").returncode == 0
    revisions = [path.split("/")[4] for path, _ in hub.requests]
    assert (revisions[0], revisions[-1]) == ("v2", "a" * 40)
    assert {token for _, token in hub.requests} == {"Bearer hf_test"}
    hub.requests.clear()
    assert hub.generate("someone/tiny@v2", HF_HUB_OFFLINE="1").returncode == 0
    assert not hub.requests
    assert_refused(hub.generate("someone/tiny@v0"), "no revision 'v0'")


def test_a_tag_fetches_one_gguf_files_parts_and_then_needs_no_network(hub, copy):
    (copy / "F32").mkdir()
    convert(copy, copy / "F32" / "tiny-f32.gguf", parts=2)
    for name in ("tiny-Q4_K_M.gguf", "tiny-BF32.gguf", "mmproj-F32.gguf"):
        (copy / name).write_text("unwanted")
    assert_refused(hub.generate("someone/tiny:Q4_K"), "no GGUF file", "tiny-Q4_K_M.gguf")
    first = hub.generate("someone/tiny:F32")
    assert first.returncode == 0, first.stderr
    assert [name for name in hub.downloads if "." in name] == [
        f"tiny-f32-0000{part}-of-00002.gguf" for part in (1, 2)
    ]
    hub.stop()
    assert hub.generate("someone/tiny:F32").stdout == first.stdout


@pytest.mark.parametrize("name", ABSENT)
def test_a_mirrors_bare_404_or_403_for_an_optional_file_is_no_outage(hub, name):
    done = hub.generate(name)
    assert (done.returncode, "Cannot ask" in done.stderr) == (0, False)


def test_what_cannot_run_is_refused_from_its_headers(hub, large, tmp_path):
    def spoilt(name):
        hub.folders[f"someone/{name}"] = shutil.copytree(large, tmp_path / name)
        return tmp_path / name

    (spoilt("no-tokenizer") / "tokenizer.json").unlink()
    edit_json(spoilt("misshapen") / "config.json", intermediate_size=512)
    os.truncate(spoilt("truncated") / "model-1.safetensors", 1 << 20)
    padding = {"padding": (np.zeros((1024, 1024), np.float32), Kind.F32)}
    write(spoilt("mamba") / "large-F32.gguf", "mamba", {}, padding)
    unknown = {"tokenizer.ggml.pre": "unheard-of"}
    convert(
        random_checkpoint(spoilt("pre"), **LARGE), tmp_path / "pre/large-F32.gguf", metadata=unknown
    )
    with hub.client():
        for name, problem in {
            "no-tokenizer": "has no tokenizer.json",
            "misshapen": "its settings imply",
            "truncated": "model-1.safetensors of someone/truncated on the hub is truncated",
            "mamba:F32": "the architecture 'mamba'",
            "pre:F32": "unheard-of",
        }.items():
            with pytest.raises(ForedraftError, match=problem):
                LLM(f"someone/{name}")
            assert 0 < hub.weight_bytes(f"someone/{name.partition(':')[0]}") <= 2 * HEADER_BYTES


@pytest.mark.parametrize("tag", ["", ":F32"])
def test_a_model_is_downloaded_only_if_it_fits_as_it_will_run(hub, large, monkeypatch, tag):
    hub.folders["someone/large"], memory = large, least_memory((large, "int8"))
    monkeypatch.setattr(machine, "available_memory", lambda: memory + (1 << 20))
    with hub.client():
        with pytest.raises(ForedraftError, match="memory"):
            LLM(f"someone/large{tag}", threads=1)
        assert 0 < hub.weight_bytes("someone/large") <= 2 * HEADER_BYTES
        LLM(f"someone/large{tag}", threads=1, quantize="int8").close()
    assert hub.weight_bytes("someone/large") > 7e6


@pytest.mark.parametrize("ranges", [206, None, 416])
def test_a_long_header_is_read_whatever_the_hub_does_with_ranges(hub, copy, ranges):
    hub.ranges = ranges
    path = convert(copy, copy / "tiny-F32.gguf", metadata={"general.tags": ["a tag"] * 20_000})
    with hub.client():
        remote, local = open_source("someone/tiny:F32"), open_source(str(path))
    assert remote.metadata == local.metadata
    assert [each.offset for each in remote.tensors.values()] == [
        each.offset for each in local.tensors.values()
    ]
    assert hub.downloads == [path.name] * (ranges == 416)


def test_weights_that_changed_after_their_header_was_read_are_not_used(hub, copy):
    convert(copy, copy / "tiny-F32.gguf")
    with hub.client():
        checkpoint, hub.commit = read_checkpoint(open_source("someone/tiny:F32")), "b" * 40
        with pytest.raises(ForedraftError, match="changed on the hub"):
            checkpoint.download()


def test_engines_share_the_weights_that_the_first_one_downloaded(hub):
    with hub.client(), LLM("someone/tiny", threads=1, weight_cache=None):
        again = read_checkpoint(open_source("someone/tiny"))
        assert open_backend(Placement(), 1).footprints(again)[0].weight_bytes == 0


def test_another_process_finds_all_the_weights(hub, large):
    hub.folders["someone/large"] = large
    with hub.client():
        for name in ("someone/large", "someone/large:F32"):
            checkpoint = read_checkpoint(open_source(name))
            assert (
                read_checkpoint(open_source(str(checkpoint.location))).config == checkpoint.config
            )


TARGET, DRAFT = "someone/SmolLM2-360M", "HuggingFaceTB/SmolLM2-135M"


def test_an_automatic_draft_that_is_too_large_to_help_is_not_downloaded(hub, large):
    hub.folders[DRAFT] = large
    done = hub.generate(TARGET)
    assert (done.returncode, "too large to save any time" in done.stderr) == (0, True)
    assert 0 < hub.weight_bytes(DRAFT) <= 2 * HEADER_BYTES


def test_an_automatic_draft_that_does_not_fit_is_not_downloaded(hub, large, monkeypatch, caplog):
    hub.folders |= {TARGET: large, DRAFT: large}
    memory = least_memory((large, None), (large, "int8")) - (1 << 20)
    monkeypatch.setattr(machine, "available_memory", lambda: memory)
    with hub.client():
        with pytest.raises(ForedraftError, match=r"'tree' needs a draft model: .*memory"):
            LLM(TARGET, speculation="tree", threads=1)
        LLM(TARGET, threads=1).close()
    assert "Continuing without a draft model" in caplog.text
    assert 0 < hub.weight_bytes(DRAFT) <= 4 * HEADER_BYTES


def test_an_automatic_draft_whose_download_fails_costs_only_speed(hub, draft, monkeypatch, caplog):
    def refuse_weights(repository, filename, **options):
        if (repository, filename) == (DRAFT, "model.safetensors"):
            raise OSError("No space left on device")
        return download(repository, filename, **options)

    hub.folders[DRAFT] = draft
    with hub.client():
        import huggingface_hub

        download = huggingface_hub.hf_hub_download
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse_weights)
        LLM(TARGET, threads=1).close()
    assert re.search("Continuing without a draft model: .*No space left", caplog.text)


@pytest.mark.parametrize(
    ("name", "original", "is_gated"),
    [
        ("Meta-Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct", True),
        ("gemma-3-4b-it", "google/gemma-3-270m-it", True),
        ("gemma-3-4b-it", "google/gemma-3-270m-it", False),
    ],
)
def test_a_gated_draft_gives_way_to_its_ungated_copy(hub, draft, caplog, name, original, is_gated):
    caplog.set_level(logging.INFO, "foredraft")
    mirror = f"unsloth/{original.partition('/')[2]}"
    hub.folders |= {original: draft, mirror: draft}
    hub.errors |= {original: ERRORS["gated"]} if is_gated else {}
    with hub.client():
        for _ in ("download", "cached"):
            hub.requests.clear()
            LLM(f"someone/{name}", threads=1).close()
    assert caplog.text.count(f"drafting with {mirror if is_gated else original}") == 2
    assert not hub.requests


def test_a_cached_model_with_a_template_asks_for_no_template_files(hub):
    with hub.client():
        source = open_source("someone/tiny")
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            source.require(name)  # Release 0.1.0 cached these, and asked for no others.
        hub.requests.clear()
        Tokenizer(open_source("someone/tiny"))
    assert not hub.requests


def test_template_files_are_downloaded_and_then_need_no_network(hub, copy):
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    (copy / "chat_template.jinja").write_text("plain")  # It replaces tokenizer_config.json's.
    legacy = hub.folders["someone/legacy"] = random_checkpoint(copy.with_name("legacy"))
    edit_json(legacy / "tokenizer_config.json", chat_template=None)
    write_json(legacy / "chat_template.json", {"chat_template": "legacy"})
    for offline in "01":
        with hub.client(HF_HUB_OFFLINE=offline):
            named, old = (Tokenizer(open_source(f"someone/{each}")) for each in ("tiny", "legacy"))
        assert named.template.texts == {"default": "plain", "tool_use": "with tools"}
        assert old.template.texts == {"default": "legacy"}


def test_a_repository_that_holds_no_checkpoint_says_what_it_holds(hub, tmp_path):
    cases = {
        "lora": (["adapter_config.json", "adapter_model.safetensors"], "a LoRA adapter"),
        "gguf": (["m-Q4_0.gguf"], "as in someone/gguf:m-Q4_0.gguf"),
        "stub": (["config.json", "m-Q4_0.gguf"], "as in someone/stub:m-Q4_0.gguf"),
        "m.gguf": (["m-Q4_0.gguf"], "as in someone/m.gguf:m-Q4_0.gguf"),
        "mirrored": (["m-Q4_0.gguf"], "as in someone/mirrored:m-Q4_0.gguf"),
        "shards": (["config.json", "model-00001-of-00002.safetensors"], "index.json that lists"),
        "gguf/m-Q4_0.gguf": ([], "owner/name:file.gguf"),
    }
    with hub.client():
        for name, (files, problem) in cases.items():
            folder = hub.folders[f"someone/{name}"] = tmp_path / "repositories" / name.split("/")[0]
            folder.mkdir(parents=True, exist_ok=True)
            for file in files:
                write_json(folder / file, {"model_type": "llama"})
            with pytest.raises(ForedraftError, match=problem):
                LLM(f"someone/{name}")
    assert set(hub.downloads) == {"config.json"}


def test_a_pickled_head_is_checked_before_its_weights_download(hub, tmp_path):
    import torch

    target = read_checkpoint(open_source(str(make_target(tmp_path / "target", "llama"))))
    folder, weights = tmp_path / "head", HEADS["eagle3"].weights()
    folder.mkdir()
    write_json(folder / "config.json", HEADS["eagle3"].config())
    torch.save({n: torch.tensor(each) for n, each in weights.items()}, folder / "pytorch_model.bin")
    hub.folders["someone/eagle"] = folder
    with hub.client():
        head = read_head(open_source("someone/eagle"), target)
        assert hub.downloads == ["config.json"]
        np.testing.assert_array_equal(
            head.tensors["fc"].read_floats(), weights["fc.weight"].ravel()
        )


def test_a_gguf_repositorys_own_mtp_file_is_the_first_draft(hub, families, tmp_path):
    folder, source = tmp_path / "repository", families / "qwen3_5"
    (folder / "MTP").mkdir(parents=True)
    convert(source, folder / "tiny-Q8_0.gguf")
    for kind in ("BF16", "Q8_0"):
        convert_head(HEADS["mtp"], source, folder / "MTP" / f"mtp-tiny-{kind}.gguf")
    hub.folders["someone/tiny"] = folder
    with hub.client():
        target = read_checkpoint(file := open_source("someone/tiny:Q8_0"))
        name = next(automatic_drafts(file, target))
        assert name == "someone/tiny:MTP/mtp-tiny-Q8_0.gguf"
        read_head(open_source(name), target).download()
        hub.requests.clear()
        assert read_head(open_source(next(automatic_drafts(file, target))), target)
    assert (hub.downloads, hub.requests) == (["mtp-tiny-Q8_0.gguf"], [])


def test_a_failed_request_does_not_keep_a_closed_models_weights(hub):
    """The hub lacks the automatic draft. Offline, the target's optional files fail too."""
    gc.collect()
    loaded = len(native_weights._loaded)
    gc.disable()
    try:
        for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
            with hub.client(**variables):
                LLM("someone/mirrored", threads=1).close()
            assert len(native_weights._loaded) == loaded
    finally:
        gc.enable()


@pytest.mark.parametrize("flags", [[], ["--draft", "someone/other"]])
def test_what_is_pulled_runs_offline_with_its_draft(hub, large, draft, flags):
    name, sibling = "someone/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    hub.folders |= {name: large, sibling: draft}
    with hub.client():
        pulled = invoke("pull", name, *flags)
    wanted = flags[-1] if flags else sibling
    assert re.findall(r"^The (\w+) (\S+) is in /", pulled.stdout, re.M) == [
        ("model", name),
        ("draft", wanted),
    ]
    hub.stop()
    done = hub.generate(name, *flags, HF_HUB_OFFLINE="1")
    assert (done.returncode, f"drafting with {wanted};" in done.stderr) == (0, True)
    assert "Cannot ask the hub" not in done.stderr


def test_a_name_that_leads_nowhere_suggests_the_models_on_disk(hub, large, tmp_path, monkeypatch):
    hub.folders["someone/Large-GGUF"] = large
    with hub.client():
        for name in ("someone/Tiny3-2B-Instruct", "someone/Large-GGUF:F32"):
            assert invoke("pull", name, "--draft", "none").returncode == 0
    monkeypatch.chdir(tmp_path)
    shutil.copytree(large, "models/my-finetune")
    for typed, meant in (
        ("somone/Tiny3-2B-Instruct", "someone/Tiny3-2B-Instruct"),
        ("tiny3-2b-instrcut", "someone/Tiny3-2B-Instruct"),
        ("tiny3:2b", "someone/Tiny3-2B-Instruct"),
        ("large:latest", "someone/Large-GGUF:large-F32.gguf"),
        ("./models/my-fintune/", "models/my-finetune"),
        ("models/my-finetune/large-F32", "models/my-finetune/large-F32.gguf"),
    ):
        for variables in ({}, {"HF_HUB_OFFLINE": "1"}):
            assert_refused(hub.generate(typed, **variables), f"Did you mean {meant}")
    assert "Did you mean" not in hub.generate("nobody/gemma").stderr
