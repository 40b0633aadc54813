"""Runs a distillation's stages: answer, train, measure. A resumed job skips what is done."""

import logging
import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from time import monotonic

import torch

from foredraft._api.llm import LLM
from foredraft._api.prompt_files import stream_prompts
from foredraft._backends.backend import free_memory
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import compare
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.heads import is_head
from foredraft._checkpoint.safetensors_files import list_tensors
from foredraft._checkpoint.siblings import accessible_copy, small_sibling
from foredraft._checkpoint.source import absolute_name, open_source
from foredraft._distill import examples
from foredraft._distill.clock import JobClock
from foredraft._distill.export import Exporter, Scores, check_exportable
from foredraft._distill.folder import DistillReport, JobFolder, Recipe
from foredraft._distill.student import Student
from foredraft._distill.trainer import Trainer
from foredraft._runtime.config import resolve_config
from foredraft._runtime.drafts import DraftConfig
from foredraft._runtime.placement import PlacementPolicy
from foredraft._system.machine import release_freed_memory, usable_cores
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import EngineOptions, Method, SamplingParams, Speculation

_log = logging.getLogger("foredraft")

# These are shares of the job's time. Training gets the rest.
_ANSWERING_SHARE, _MEASURING_SHARE = 0.45, 0.05
_TIMED_PROMPTS = 12
_CPU_CACHE_TOKENS = 8192  # On a CPU, a larger batch is no faster and only takes memory.


@dataclass(frozen=True)
class DistillArgs:
    target: str
    prompts: Path
    out: Path
    minutes: float
    max_tokens: int
    raw: bool
    seed: int
    options: EngineOptions  # Its `draft` is the model to train.
    started: float  # When the command began, by time.monotonic.


def distill(args: DistillArgs) -> DistillReport:
    job = _Distillation(args)
    with JobFolder.open(args.out, job.recipe) as folder:
        report = folder.manifest.report
        if report and not report.steps and args.minutes > folder.manifest.minutes:
            folder.reopen()  # Training gained nothing, so there is no better draft to lose.
        return folder.manifest.report or job.run(folder)


class _Distillation:
    """__init__ validates all the input, so a refused job leaves the folder untouched."""

    def __init__(self, args: DistillArgs) -> None:
        self._args, options = args, args.options
        self._records, digest = examples.sample(stream_prompts(args.prompts))
        self._draft_name = _draft_name(args)
        source = open_source(self._draft_name)
        if not isinstance(source, CheckpointFiles):
            raise OptionError(
                f"{source.name} is a GGUF file; train the checkpoint that it came from"
            )
        if is_head(source):
            raise OptionError(f"{source.name} is a head, and distill trains draft models only")
        config = resolve_config(
            args.target, Speculation("tree"), replace(options, draft=self._draft_name)
        )
        if not isinstance(config.draft, DraftConfig) or config.draft.is_cross_tokenizer:
            raise OptionError(
                f"the draft {source.name} has another tokenizer than {config.target.name}; "
                "name one with the same tokenizer with --draft"
            )
        self._source = source
        self._draft = config.draft.checkpoint
        check_exportable(self._draft)
        self._tokenizer = config.tokenizer
        self.recipe = Recipe(
            target=absolute_name(args.target),
            draft=absolute_name(self._draft_name),
            prompts=digest,
            quantize=options.quantize,
            max_tokens=args.max_tokens,
            raw=args.raw,
            seed=args.seed,
            dtype=options.dtype,
        )
        for record in self._records:
            examples.encode(record, self._tokenizer, self.recipe)
        # "auto" would run without a draft model that is too large, and so time neither draft.
        self._timed_method: Method = "tree" if config.is_draft_too_large else "auto"
        if config.placement.is_cpu:
            options = replace(options, kv_cache_tokens=options.kv_cache_tokens or _CPU_CACHE_TOKENS)
        self._options = replace(options, draft=None, prefix_cache_tokens=0)

    def run(self, folder: JobFolder) -> DistillReport:
        manifest, clock = folder.manifest, JobClock(folder, self._args.started)
        manifest.minutes, seconds = self._args.minutes, 60 * self._args.minutes
        if manifest.stage != "answer" and not examples.are_enough(folder.answers):
            raise ForedraftError(
                f"the answers in {folder.answers} are gone, so this job cannot resume; "
                "restore them, or start again with another --out"
            )
        if manifest.stage != "measure":
            device = self._training_device(folder)
            self._draft.download()  # If this fails, no time has gone into answers yet.
        if manifest.stage == "answer":
            self._answer(folder, clock, until=_ANSWERING_SHARE * seconds)
            manifest.stage = "train"
            clock.save(now=True)
        if manifest.stage == "train":
            self._train(
                folder, clock, device, (1 - _MEASURING_SHARE) * seconds - manifest.load_seconds
            )
            manifest.stage = "measure"
            clock.save(now=True)
        numbers, scores = examples.answered(folder.answers), Scores.of(folder)
        held_out = list(filter(examples.is_held_out, numbers))
        timed = held_out[:_TIMED_PROMPTS]
        speeds = self._measure(folder, clock, timed, until=seconds) if scores.steps else None
        acceptance = scores.before, scores.best
        manifest.report = DistillReport(
            len(numbers), len(held_out), scores.steps, acceptance, speeds
        )
        clock.save(now=True)
        folder.trainer.unlink(missing_ok=True)
        return manifest.report

    def _training_device(self, folder: JobFolder) -> torch.device:
        """Chooses the device, and checks its memory and the disk before any time is spent."""
        # Training is in float32, and naming a dtype selects the torch back end.
        policy = PlacementPolicy(EngineOptions(device=self._options.device, dtype="float32"))
        [device] = policy.place_target(self._draft).devices
        specs = self._draft.config.tensors.values()
        trained = sum(math.prod(spec.shape) for spec in specs if spec.trainable)
        loaded = sum(math.prod(spec.shape) for spec in specs if not spec.on_disk)
        # The export copies every tensor of the files, including those that no pass reads.
        files = {each.file for each in list_tensors(self._source).values()}
        exported = sum(file.size for file in files)
        # The trainer's file holds 12 bytes for each trained weight: the weight and Adam's two
        # moments. The total is doubled because each new file is written beside the old one.
        folder.require_room(2 * (12 * trained + exported))
        # In memory, a weight takes about 6 bytes, as float32 and a 16-bit copy. A trained weight
        # takes about 14 more, mostly for its gradient and Adam's two moments.
        needed = 14 * trained + 6 * loaded
        if device == "cpu":  # The export also holds the tensors that the student does not load.
            stored = self._draft.tensors
            needed += exported - sum(stored[spec.name].size for spec in specs if not spec.on_disk)
        if needed > (free := free_memory(device)):
            raise ForedraftError(
                f"training {self._draft.name} needs over {needed / 1e9:.1f} GB, and {device} has "
                f"{free / 1e9:.1f} GB free; choose a smaller draft"
            )
        return torch.device(device)

    def _answer(self, folder: JobFolder, clock: JobClock, until: float) -> None:
        if done := len(examples.answered(folder.answers)):
            _log.info("Resuming after %d answers", done)
        began = monotonic()
        llm = LLM(self._args.target, speculation="off", **asdict(self._options))
        folder.manifest.load_seconds = monotonic() - began
        with llm, clock.stage("Answering", until) as stage:
            too_long = examples.answer_all(
                llm, self._tokenizer, self.recipe, self._records, folder.answers, stage
            )
        count = len(examples.answered(folder.answers))
        if not examples.are_enough(folder.answers):
            clock.save(now=True)
            remedy = "they are kept, so resume with more --minutes"
            if count + too_long == len(self._records):
                remedy = "the others overflow the context, so give shorter ones and another --out"
            raise ForedraftError(
                f"only {count} prompts were answered, and distilling needs "
                f"{examples.FEWEST_PROMPTS}, with some to hold out; {remedy}"
            )
        _log.info("%d prompts are answered", count)

    def _train(
        self, folder: JobFolder, clock: JobClock, device: torch.device, until: float
    ) -> None:
        torch.set_num_threads(self._options.threads or usable_cores())
        exporter = Exporter(self._source, self._draft, folder)
        try:
            with clock.stage("Training", until) as stage:
                Trainer(Student(self._draft, device), exporter, folder).run(stage)
        except torch.OutOfMemoryError:
            raise ForedraftError(
                f"{device} ran out of memory in training; choose a smaller draft"
            ) from None
        release_freed_memory()  # The target is about to need the memory.

    def _measure(
        self, folder: JobFolder, clock: JobClock, numbers: list[int], until: float
    ) -> tuple[float, float] | None:
        """Returns the tokens a second with the old draft and the new, on held-out prompts."""
        speeds, args = None, self._args
        if clock.seconds + folder.manifest.load_seconds > until:
            return None
        with ExitStack() as stack:
            clients = {}
            for draft in (self._draft_name, str(folder.path)):
                options = asdict(replace(self._options, draft=draft))
                llm = LLM(args.target, speculation=self._timed_method, **options)
                clients[draft] = LocalClient(stack.enter_context(llm), args.raw)
            stage = stack.enter_context(clock.stage("Measuring", until))
            params = SamplingParams(temperature=0, max_tokens=args.max_tokens)
            results = compare(clients, [self._records[number] for number in numbers], params)
            for count, (old, new) in enumerate(results, 1):
                if old.tokens_per_second and new.tokens_per_second:
                    speeds = old.tokens_per_second, new.tokens_per_second
                stage.advance(count / len(numbers), f"{count} prompts")
                # Stop unless there is time for a prompt that takes 1.5 times the mean so far.
                if stage.elapsed_fraction * (count + 1.5) / count > 1:
                    break
        return speeds


def _draft_name(args: DistillArgs) -> str:
    name = args.options.draft
    if name == "auto" and (sibling := small_sibling(args.target)):
        return accessible_copy(sibling)
    if name is None or name == "auto":
        raise OptionError(f"no draft model is known for {args.target}; name one with --draft")
    return name
