"""foredraft distill"""

import sys
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft._cli import display, flags
from foredraft._system.extras import require_extra
from foredraft._types.errors import OptionError
from foredraft._types.options import EngineOptions

if TYPE_CHECKING:
    from foredraft._distill.folder import DistillReport

_TARGET_OPTIONS = [
    "quantize",
    "dtype",
    "device",
    "backend",
    "tensor_parallel",
    "threads",
    "kv_cache_tokens",
    "weight_cache",
]


@flags.with_flags(_TARGET_OPTIONS)
def distill(
    model: flags.ModelArgument,
    prompts: Annotated[
        Path, typer.Option(help="A file of prompts like those that you will serve.")
    ],
    out: Annotated[
        Path, typer.Option(help="A new folder for the draft, or the folder of a job to resume.")
    ],
    draft: Annotated[str, typer.Option(help="The draft model to start from.")] = "auto",
    minutes: Annotated[
        float, typer.Option(help="The time limit for the whole job, over all its runs.")
    ] = 30,
    max_tokens: Annotated[
        int, typer.Option(min=1, max=512, help="The most tokens in each answer.")
    ] = 128,
    raw: flags.RawOption = False,
    seed: Annotated[int, typer.Option(help="The seed for shuffling the training examples.")] = 0,
    **option_flags: Any,
) -> None:
    """Train a draft model on a target model's answers to your prompts."""
    started = monotonic()
    if not 0 < minutes <= 1e6:
        raise OptionError(f"--minutes cannot be {minutes}: expected a positive number")
    options = EngineOptions(draft=draft, **flags.given(option_flags))
    require_extra("torch", "foredraft distill")
    from foredraft._distill import job

    args = job.DistillArgs(
        target=model,
        prompts=prompts,
        out=out,
        minutes=minutes,
        max_tokens=max_tokens,
        raw=raw,
        seed=seed,
        options=options,
        started=started,
    )
    try:
        report = job.distill(args)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    display.write(_format_report(report, out))


def _format_report(report: "DistillReport", out: Path) -> str:
    before, after = report.acceptance
    opening = f"{report.answers} answers, of which {report.held_out} were held out. On those"
    if after <= before:
        return (
            f"{opening}, greedy acceptance is {before:.1%}.\n"
            f"Nothing improved, so {out} holds the draft unchanged. "
            "Try more --minutes, or more prompts and another --out.\n"
        )
    speed = "not measured, for lack of time"
    if report.tokens_per_second:
        old, new = report.tokens_per_second
        speed = f"{old:.1f} -> {new:.1f} tokens/s ({new / old:.2f}x)"
    return (
        f"{opening}:\n"
        f"  greedy acceptance  {before:.1%} -> {after:.1%}, after {report.steps} steps\n"
        f"  speed              {speed}\nUse it with --draft {out}\n"
    )
