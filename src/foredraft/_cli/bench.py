"""foredraft bench"""

import re
import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft._api.prompt_files import read_prompts, select
from foredraft._api.prompt_record import PromptRecord
from foredraft._cli import flags
from foredraft._cli.bench_report import check_report, write_report
from foredraft._types.errors import OptionError
from foredraft._types.options import (
    METHODS_WITH_A_MODEL,
    EngineOptions,
    SamplingParams,
    Speculation,
)
from foredraft._types.validation import json_object

if TYPE_CHECKING:
    from foredraft._bench.compare import Summary

_BUILT_IN_PROMPTS = Path(__file__).parent.parent / "_bench" / "prompts.jsonl"
# With prefix caching, an earlier prompt could speed up a later one.
_NO_PREFIX_CACHE: flags.OptionValues = {"prefix_cache_tokens": 0}
# Engines cannot share a trace file, so trace can be set only for a single method.
_SHARED = [name for name in flags.names_of(EngineOptions) if name != "trace"]
_PER_METHOD = [name for name in flags.names_of(EngineOptions, Speculation) if name != "method"]
_PER_METHOD += ["temperature"]
_METHODS_HELP = (
    "The methods to compare, separated by commas. The first is the baseline. "
    "Each may have its own options, as in off,chain:draft_tokens=4."
)


@flags.with_flags(_SHARED)
def bench(
    model: flags.ModelArgument,
    methods: Annotated[str, typer.Option(help=_METHODS_HELP)] = "off,auto",
    prompts: Annotated[
        Path | None,
        typer.Option(help="A file of prompts. If unset, six built-in prompts are used."),
    ] = None,
    question_ids: Annotated[
        str, typer.Option(help="Use only the prompts with these ids, separated by commas.")
    ] = "",
    peer: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="An OpenAI-compatible server to compare."),
    ] = None,
    peer_body: Annotated[str, typer.Option(help="JSON fields to add to peers' requests.")] = "{}",
    max_tokens: Annotated[
        int, typer.Option(help="The most tokens to generate for each prompt.")
    ] = 128,
    temperature: Annotated[float, typer.Option(help=flags.help_of("temperature"))] = 0.0,
    seed: Annotated[
        int, typer.Option(help="The first prompt's seed. Each later prompt adds one.")
    ] = 0,
    raw: flags.RawOption = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each method or peer.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(help="Write an HTML report, with advice, to this file.")
    ] = None,
    **option_flags: Any,
) -> None:
    """Compare the speed of methods and other servers, which take turns on the same prompts."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    records = select(read_prompts(prompts or _BUILT_IN_PROMPTS), question_ids)
    method_options = _method_options(_split(methods), flags.given(option_flags))
    peers, body = [_peer(text) for text in peer or []], json_object("--peer-body", peer_body)
    names = [name for name, _ in method_options + peers]
    if not names or len(set(names)) < len(names):
        raise OptionError("give at least one method or peer, and no name twice")
    if report:
        check_report(report, prompts, has_methods=bool(method_options))

    summaries = _run_comparison(
        model, method_options, peers, body, records, params, raw=raw, as_json=as_json
    )
    if report:
        write_report(report, model, dict(method_options), records, params, summaries, raw=raw)


def _run_comparison(
    model: str,
    method_options: list[tuple[str, flags.OptionValues]],
    peers: list[tuple[str, str]],
    body: dict[str, Any],
    records: list[PromptRecord],
    params: SamplingParams,
    *,
    raw: bool,
    as_json: bool,
) -> "list[Summary]":
    """Prints the results. No engine outlives the call, since the report measures memory next."""
    from rich.console import Console
    from rich.progress import track

    from foredraft._bench.clients import BenchClient, LocalClient, PeerClient
    from foredraft._bench.compare import compare
    from foredraft._bench.printing import print_lines, print_table

    names = [name for name, _ in method_options + peers]
    with ExitStack() as stack:
        clients: dict[str, BenchClient] = {}
        for name, url in peers:
            clients[name] = stack.enter_context(closing(PeerClient(url, model, body, raw)))
        for name, options in method_options:
            llm = stack.enter_context(flags.open_llm(model, _NO_PREFIX_CACHE | options))
            for record in records:  # Validate every prompt now, so that none fails halfway.
                record.stream(llm, params, raw=raw)
            clients[name] = LocalClient(llm, raw, options.get("temperature"))
        # Automatic refresh is off, because its thread would disturb the timings.
        progress = track(
            records,
            "Prompts",
            auto_refresh=False,
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        latest: deque[list[Summary]] = deque(maxlen=1)
        try:
            latest.extend(compare({name: clients[name] for name in names}, progress, params))
        finally:  # After Ctrl-C or a peer's failure, still print the finished prompts' figures.
            for summaries in latest:
                (print_lines if as_json else print_table)(summaries)
    return latest[0]


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _method_options(
    specs: list[str], shared: flags.OptionValues
) -> list[tuple[str, flags.OptionValues]]:
    """Adds the command's shared flags to each method's own options.

    An engine warns of a flag that it does not use. So flags such as --draft go only to the methods
    that use a draft model, unless there is none and the warning is deserved.
    """
    own = {spec: _parse_method(spec) for spec in specs}
    with_model = {spec for spec in specs if own[spec]["method"] in METHODS_WITH_A_MODEL}
    for_others = flags.without_draft_model(shared) if with_model else shared
    return [(spec, (shared if spec in with_model else for_others) | own[spec]) for spec in specs]


def _parse_method(spec: str) -> flags.OptionValues:
    """Parses one entry of --methods, such as chain:draft_tokens=4."""
    # Split only at a colon before name=. Others belong to a value, as in draft=tcp://host:port.
    method, *settings = re.split(r":(?=[\w-]+=)", spec)
    options = {"method": method}
    for setting in settings:
        options |= flags.parse_setting(setting, _PER_METHOD)
    # Building these validates them before any model is loaded.
    Speculation(**flags.pick(options, Speculation))
    SamplingParams(**flags.pick(options, SamplingParams))
    return options


def _peer(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise OptionError(f"--peer takes NAME=URL, as in llama=http://127.0.0.1:8080, not {text!r}")
    return name, url
