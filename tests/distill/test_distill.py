"""foredraft distill, on tiny models."""

import errno
import json
import random
import re
import shutil
import signal
import subprocess
import sys
from time import monotonic

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json, make_tokenizer, random_checkpoint
from support.commands import invoke
from support.families import SMALL, TOKENS, make, with_towers
from support.kernels import relative_error
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._api.prompt_files import stream_prompts
from foredraft._bench.compare import total
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._cli.distill import _format_report
from foredraft._distill import clock, examples, folder, student, trainer
from foredraft._distill.export import Exporter, Scores, check_exportable
from foredraft._distill.job import DistillArgs, distill
from foredraft._distill.loss import acceptance_loss, mean_loss_gradient
from foredraft._types.options import EngineOptions


def texts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh ", k=8)) + str(n) for n in range(count)]


def write_prompts(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def poor_draft(target, tmp_path_factory):
    return with_noisy_layers(target, tmp_path_factory.mktemp("poor") / "draft", 0.2)


def with_noisy_layers(target, path, share):
    """Copies the target's tables, and adds noise to its layers' matrices."""
    shutil.copytree(target, path)
    tensors, generator = load_file(target / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        noise = (
            share
            * tensor.float().std(correction=0)
            * torch.randn(tensor.shape, generator=generator)
        )
        tensors[name] = tensor.float() + noise * ("_proj" in name)
    save_file(tensors, path / "model.safetensors")
    return path


@pytest.fixture
def run(target, poor_draft, tmp_path):
    def run(records=None, draft=poor_draft, minutes=100, max_tokens=24, device="cpu", **options):
        prompts = write_prompts(tmp_path / "prompts.jsonl", records or texts(20))
        options = EngineOptions(draft=str(draft), device=device, threads=1, **options)
        settings = minutes, max_tokens, False, 0, options, monotonic()
        return distill(DistillArgs(str(target), prompts, tmp_path / "out", *settings))

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_acceptance_rises_on_new_prompts_and_the_text_stays(
    run, target, poor_draft, tmp_path, device
):
    report = run(texts(200), device=device)
    assert (report.answers, report.held_out) == (200, 20)
    assert report.acceptance[1] > report.acceptance[0] + 0.05
    assert min(report.tokens_per_second) > 0
    questions = [[{"role": "user", "content": text}] for text in texts(40, seed=1)]
    answers, chain = [], Speculation("chain", draft_tokens=3)
    for draft in (poor_draft, tmp_path / "out"):
        with LLM(target, draft=draft, speculation=chain, device="cpu") as llm:
            answers.append(llm.chat(questions, SamplingParams(max_tokens=24)))
    before, after = (total([each.stats for each in some]).acceptance_rate for some in answers)
    assert after > before + 0.05
    assert [each.token_ids for each in answers[0]] == [each.token_ids for each in answers[1]]


# Runs the command, and kills it as soon as it has written a file whose path matches a pattern.
DYING_COMMAND = """
import os, signal, sys, threading
from foredraft._cli import main
from foredraft._distill import folder

pattern, write, lock = sys.argv.pop(1), folder.write_atomically, threading.Lock()

def write_and_die(path, writer):
    with lock:
        write(path, writer)
        if path.match(pattern):
            os.kill(os.getpid(), signal.SIGKILL)

folder.write_atomically = write_and_die
main()
"""


@pytest.mark.long
def test_a_job_killed_in_each_stage_resumes_to_the_same_draft(run, target, poor_draft, tmp_path):
    assert run(texts(100)).steps > 0  # Or both folders would hold the original draft.
    out = tmp_path / "killed"
    arguments = ["distill", target, "--draft", poor_draft, "--prompts", tmp_path / "prompts.jsonl"]
    arguments += ["--out", out, "--max-tokens", "24", "--threads", "1", "--minutes", "1000"]

    def stamps():
        folder = out / "work" / "answers"
        return {n: (folder / str(n)).stat().st_mtime_ns for n in examples.answered(folder)}

    def kill_after(pattern):
        command = [sys.executable, "-c", DYING_COMMAND, pattern, *arguments]
        killed = subprocess.run(command, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        return killed.stderr

    kill_after("answers/7")
    early = stamps()
    assert len(early) < 100
    assert f"Resuming after {len(early)} answers" in kill_after("work/trainer")
    done = invoke(*arguments)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Resuming after \d+ steps", done.stderr)
    assert "before training" not in done.stderr
    assert f"Use it with --draft {out}" in done.stdout
    assert early.items() < stamps().items()
    resumed, whole = (load_file(each / "model.safetensors") for each in (out, tmp_path / "out"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("family", SMALL)
def test_training_runs_each_family_and_transformers_loads_the_result(
    families, tmp_path, family, monkeypatch
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    source = open_source(str(families / family))
    checkpoint = read_checkpoint(source)
    check_exportable(checkpoint)
    model = student.Student(checkpoint, torch.device("cpu"))
    with torch.no_grad():
        for weight in model.trained.values():
            weight += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
        logits = model.logits(
            [torch.tensor([5, 6]), torch.tensor(TOKENS)], [0, len(TOKENS)]
        ).numpy()
        Exporter(source, checkpoint, folder.JobFolder(tmp_path, None)).write(
            model.trained, Scores(0, 1, 1)
        )
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert relative_error(logits, loaded.numpy()) < 1e-4
    assert relative_error(logits, np.load(families / family / "logits.npy")) > 0.05
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template
    reloaded = student.Student(read_checkpoint(open_source(str(tmp_path))), torch.device("cpu"))
    torch.testing.assert_close(reloaded.weights, model.weights, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss", "lfm2"])
def test_a_students_gradients_match_finite_differences(families, family, monkeypatch):
    """They also keep their direction when the matmuls are in bf16."""
    model = student.Student(
        read_checkpoint(open_source(str(families / family))), torch.device("cpu")
    )
    weights, texts = list(model.trained.values()), [torch.tensor(TOKENS[:n]) for n in (9, 70)]
    expected = np.load(families / family / "logits.npy")[[7, 8, 67, 68, 69]]
    mix = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))

    def gradient(*, in_bf16):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: in_bf16)
        return parameters_to_vector(
            torch.autograd.grad((model.logits(texts, [2, 3]) * mix).sum(), weights)
        )

    rounded, exact = gradient(in_bf16=True), gradient(in_bf16=False)
    assert torch.cosine_similarity(rounded, exact, 0) > 0.9
    with torch.no_grad():
        logits = model.logits(texts, [2, 3])
        assert relative_error(logits.numpy(), expected) < 1e-4
        step = 1e-4 * exact / exact.norm()
        vector_to_parameters(parameters_to_vector(weights) + step, weights)
        rise = ((model.logits(texts, [2, 3]) - logits) * mix).sum()
    assert rise == pytest.approx(float(step @ exact), rel=0.02)


def test_a_model_with_experts_and_a_vision_tower_distils_from_end_to_end(tmp_path):
    config, prompts = with_towers(SMALL["gemma4_moe"]), write_prompts(tmp_path / "p", texts(100))
    target, draft, out = (tmp_path / name for name in ("target", "draft", "out"))
    make(target, config, TOKENS)
    with_noisy_layers(target, draft, 0.6)
    options = EngineOptions(draft=str(draft), device="cpu", threads=1)
    report = distill(
        DistillArgs(str(target), prompts, out, 100, 12, False, 0, options, monotonic())
    )
    assert report.acceptance[1] > report.acceptance[0] + 0.05
    before, after = (load_file(each / "model.safetensors") for each in (draft, out))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert any("experts" in name for name in changed)
    assert any("vision" in name for name in after)
    assert not any("vision" in name for name in changed)


def test_a_draft_with_quantized_weights_is_refused_before_the_folder_is_made(run, copy, tmp_path):
    tensors, name = load_file(copy / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1)}
    save_file(tensors, copy / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": None}
    edit_json(copy / "config.json", quantization_config=fp8)
    with pytest.raises(ForedraftError, match="has F8_E4M3 weights, which cannot be trained"):
        run(draft=copy)
    assert not (tmp_path / "out").exists()


def test_a_trained_draft_keeps_its_named_templates(copy, tmp_path):
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    source, out = open_source(str(copy)), tmp_path / "out"
    out.mkdir()
    Exporter(source, read_checkpoint(source), folder.JobFolder(out, None)).write(
        {}, Scores(0, 1, 1)
    )
    assert (out / "additional_chat_templates/tool_use.jinja").read_text() == "with tools"


def test_the_loss_is_least_where_the_draft_is_the_target():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(50, 40, generator=generator)
    top_logprobs, top_tokens = logits.log_softmax(1).topk(16)
    other = logits + 0.5 * torch.randn(50, 40, generator=generator)
    least, more = (acceptance_loss(each, top_tokens, top_logprobs) for each in (logits, other))
    assert (least < more).all()


def test_the_gradient_by_blocks_of_rows_is_that_of_the_mean_loss():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(25, 50_000, generator=generator, requires_grad=True)
    top_logprobs, top_tokens = (3 * logits.detach()).log_softmax(1).topk(16)
    acceptance_loss(logits, top_tokens, top_logprobs).mean().backward()
    torch.testing.assert_close(mean_loss_gradient(logits, top_tokens, top_logprobs), logits.grad)


def test_a_records_own_answer_is_scored_and_not_generated(run, target, tmp_path):
    def record(number, text):
        content = "Given." if number % 3 else [{"type": "text", "text": "Given."}]
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": content}]
        return {"messages": turns} if number % 2 else {"prompt": text, "answer": "Given."}

    run([record(*each) for each in enumerate(texts(20))])
    stored = [examples.Example.load(path) for path in (tmp_path / "out/work/answers").iterdir()]
    tokenizer = make_tokenizer()
    assert {tokenizer.decode(each.tokens[-7:].tolist()) for each in stored} == {">Given."}
    with LLM(target) as llm:
        [last] = llm.generate(
            [stored[0].tokens[:-1].tolist()], SamplingParams(max_tokens=1, logprobs=16)
        )
    assert stored[0].top_tokens.shape == (6, 16)
    assert stored[0].top_tokens[-1].tolist() == list(last.logprobs[0].top)


def test_a_draft_that_cannot_improve_is_left_as_it_was(run, target, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0.5)
    report = run(draft=target)
    assert "Nothing improved" in _format_report(report, tmp_path)
    kept, original = (load_file(each / "model.safetensors") for each in (tmp_path / "out", target))
    torch.testing.assert_close(kept, original, rtol=0, atol=0)
    assert report.tokens_per_second is None
    assert run(draft=target) == report


def test_a_job_that_gained_nothing_trains_again_with_more_minutes(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "_LEARNING_RATE", 0)
        assert run(texts(100)).steps == 0
    assert run(texts(100)).steps == 0
    better = run(texts(100), minutes=200)
    assert better.acceptance[1] > better.acceptance[0]
    assert run(texts(100), minutes=300) == better


def test_prompts_that_overflow_are_not_blamed_on_time(run):
    with pytest.raises(ForedraftError, match=r"only 19 prompts.*overflow the context"):
        run([*texts(19), "x" * 10_000])


def test_a_job_whose_answers_were_deleted_says_so(run, tmp_path):
    run()
    edit_json(tmp_path / "out/distill.json", stage="train", report=None)
    shutil.rmtree(tmp_path / "out/work")
    with pytest.raises(ForedraftError, match="are gone"):
        run()


def test_the_minutes_bound_every_stage(run, tmp_path, monkeypatch):
    """On a clock that moves only as work is reported."""
    now, advance = [monotonic()], clock.StageTimer.advance

    def slowly(stage, *status):
        now[0] += 10
        advance(stage, *status)

    monkeypatch.setattr(clock.StageTimer, "advance", slowly)
    monkeypatch.setattr(clock, "monotonic", lambda: now[0])
    report = run(texts(500), minutes=30)
    assert 70 < report.answers < 120
    assert 0 < report.steps < 100
    assert json.loads((tmp_path / "out/distill.json").read_text())["seconds"] <= 30 * 60


def test_too_little_time_is_an_error_and_more_goes_on(run):
    with pytest.raises(ForedraftError, match=r"only 0 prompts were answered.*more --minutes"):
        run(minutes=1e-6)
    assert run().answers == 20


def test_the_time_of_earlier_runs_counts_against_the_minutes(run, tmp_path):
    with pytest.raises(ForedraftError, match="more --minutes"):
        run(minutes=1e-6)
    edit_json(tmp_path / "out/distill.json", seconds=100 * 60)
    with pytest.raises(ForedraftError, match="only 0 prompts were answered"):
        run(minutes=100)


def test_what_cannot_work_is_refused_before_the_folder_is_made(run, tmp_path):
    with pytest.raises(ForedraftError, match="19 different prompts, and distilling needs 20"):
        run(texts(19) * 2)
    with pytest.raises(ForedraftError, match=r"line 21, in the answer: .*not valid Unicode"):
        run([*texts(20), {"prompt": "Hi", "answer": "cut \ud83d"}])
    other = random_checkpoint(tmp_path / "other")
    make_tokenizer([("a", "b")]).save(str(other / "tokenizer.json"))
    with pytest.raises(ForedraftError, match="another tokenizer"):
        run(draft=other)
    with pytest.raises(ForedraftError, match="name one with --draft"):
        run(draft="auto")
    assert not (tmp_path / "out").exists()


def contents(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


def test_a_folder_that_holds_something_else_is_left_alone(run, target, tmp_path):
    out = shutil.copytree(target, tmp_path / "out")
    with pytest.raises(ForedraftError, match="holds something other than a distillation"):
        run()
    assert sorted(contents(out).values()) == sorted(contents(target).values())

    shutil.rmtree(out)
    run()
    before = contents(out)
    for changes, problem in (
        ({"records": texts(21)}, "other prompts"),
        ({"max_tokens": 9}, "max_tokens set to 24"),
        ({"dtype": "float32"}, "dtype set to 'auto'"),
    ):
        with pytest.raises(ForedraftError, match=problem):
            run(**changes)
    assert contents(out) == before
    edit_json(out / "distill.json", format=2)
    with pytest.raises(ForedraftError, match="has the format 2"):
        run()


def test_two_jobs_cannot_share_a_folder(run, tmp_path):
    recipe = folder.Recipe("a", "b", "c", None, 1, False, 0)
    with (
        folder.JobFolder.open(tmp_path / "out", recipe),
        pytest.raises(ForedraftError, match="is running"),
    ):
        run()


def test_a_full_disk_is_named_and_loses_nothing(run, tmp_path, monkeypatch):
    save = folder.save_file

    def fill_up(tensors, path, metadata):
        if path.name.startswith("trainer"):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9, 9, 0))
        with pytest.raises(ForedraftError, match=r"0\.0 GB free.*make room"):
            run()
    with monkeypatch.context() as patch:
        patch.setattr(folder, "save_file", fill_up)
        with pytest.raises(ForedraftError, match="No space left on device"):
            run()
    assert not list(tmp_path.rglob("*.partial"))
    assert run().answers == 20


def test_a_large_file_is_sampled_in_one_pass_whatever_its_order(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_MOST_PROMPTS", 50)
    samples = [
        examples.sample(stream_prompts(write_prompts(tmp_path / "p.jsonl", records)))
        for records in (texts(2500), texts(2500)[::-1])
    ]
    assert samples[0][1] == samples[1][1]
    records = samples[0][0]
    assert len(records) == 50
    assert all(each.location.endswith(f"line {int(each.content[8:]) + 1}") for each in records)
