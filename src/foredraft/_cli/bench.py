"""foredraft bench"""

import json
import re
import sys
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft._checking import checked
from foredraft._cli import flags
from foredraft._errors import OptionError
from foredraft._extras import require_extra
from foredraft._options import EngineOptions, SamplingParams, Speculation
from foredraft._prompts import PromptRecord, read_prompts, select
from foredraft._writing import check_writable, write_atomically

if TYPE_CHECKING:
    from foredraft._bench.race import Summary

_OWN_PROMPTS = Path(__file__).parent.parent / "_bench" / "prompts.jsonl"
# A trace is one engine's, so it is for a single method's settings alone.
_SHARED = [name for name in flags.names_of(EngineOptions) if name != "trace"]
_PER_METHOD = [name for name in flags.names_of(EngineOptions, Speculation) if name != "method"]
_PER_METHOD += ["temperature"]
_NO_HEAD_START: flags.Given = {"prefix_cache_tokens": 0}  # From an earlier prompt.
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_METHODS_HELP = "Separated by commas, each with any settings of its own: off,chain:draft_tokens=4."


@flags.with_flags(_SHARED)
def bench(
    model: flags.ModelArgument,
    methods: Annotated[str, typer.Option(help=_METHODS_HELP)] = "off,auto",
    prompts: Annotated[Path | None, typer.Option(help="Unset, six built-in prompts.")] = None,
    question_ids: Annotated[str, typer.Option(help="Only these, separated by commas.")] = "",
    peer: Annotated[
        list[str] | None, typer.Option(metavar="NAME=URL", help="An OpenAI-compatible server.")
    ] = None,
    peer_body: Annotated[str, typer.Option(help="JSON fields to add to peers' requests.")] = "{}",
    max_tokens: Annotated[int, typer.Option(help="The most tokens for each prompt.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="For the first prompt; the next adds one.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a contender a line.")] = False,
    report: Annotated[Path | None, typer.Option(help="Write a page of charts here.")] = None,
    **option_flags: Any,
) -> None:
    """Compare methods and peers, taking turns on the same prompts."""
    from rich.console import Console
    from rich.progress import track

    from foredraft._bench.contenders import Contender, Local, Peer
    from foredraft._bench.printing import print_lines, print_table
    from foredraft._bench.race import race

    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    records = select(read_prompts(prompts or _OWN_PROMPTS), question_ids)
    given = flags.given(option_flags)
    asked = [(name, given | _settings(name)) for name in _split(methods)]
    peers, body = [_peer(text) for text in peer or []], _peer_body(peer_body)
    names = [name for name, _ in asked + peers]
    if not names or len(set(names)) < len(names):
        raise OptionError("give at least one method or peer, and no name twice")
    if report:
        _check_report(report, prompts, has_methods=bool(asked))

    with ExitStack() as stack:
        contenders: dict[str, Contender] = {}
        for name, url in peers:
            contenders[name] = stack.enter_context(closing(Peer(url, model, body, raw)))
        for name, options in asked:
            llm = stack.enter_context(flags.open_llm(model, _NO_HEAD_START | options))
            for record in records:  # A bad prompt must not end the race halfway.
                record.stream(llm, params, raw=raw)
            contenders[name] = Local(llm, raw, options.get("temperature"))
        # No automatic refresh: its thread would take time from what is being timed.
        progress = track(
            records,
            "Prompts",
            auto_refresh=False,
            console=Console(stderr=True),
            transient=True,
            disable=not sys.stderr.isatty(),
        )
        standings: deque[list[Summary]] = deque(maxlen=1)
        try:
            standings.extend(race({name: contenders[name] for name in names}, progress, params))
        finally:  # After Ctrl-C or a peer's failure, the prompts that were finished still count.
            for summaries in standings:
                (print_lines if as_json else print_table)(summaries)
    if report:
        _write_report(report, model, dict(asked), records, params, standings[0], raw=raw)


def _check_report(path: Path, prompts: Path | None, *, has_methods: bool) -> None:
    require_extra("report", "--report")
    check_writable(path)
    if not has_methods:
        raise OptionError("--report measures the model here, so it needs at least one method")
    if prompts and path.exists() and path.samefile(prompts):
        raise OptionError(f"--report would overwrite the prompts in {path}; choose another file")


def _write_report(
    path: Path,
    model: str,
    methods: dict[str, flags.Given],
    records: list[PromptRecord],
    params: SamplingParams,
    summaries: "list[Summary]",
    *,
    raw: bool,
) -> None:
    from foredraft._bench.probes import probe
    from foredraft._bench.report import Findings, recommended, render
    from foredraft._plan import make_plan

    print("Measuring passes and hit rates for the report", file=sys.stderr)
    comparable = [name for name, options in methods.items() if "temperature" not in options]
    best = recommended([each for each in summaries if each.name in comparable])
    best_name = best and best.name
    # The probes describe a set-up that was raced: the best, unless only others have a draft model.
    probed = max(methods, key=lambda name: (_has_model(methods[name]), name == best_name))
    speculation, options = flags.engine_settings(_NO_HEAD_START | methods[probed])
    probes = probe(make_plan(model, speculation, options), options, records, params, raw=raw)
    advice = ["foredraft", "serve", model, *_serving_flags(methods[best.name])] if best else []
    command = ["foredraft", *(_CREDENTIALS.sub("", word) for word in sys.argv[1:])]
    page = render(
        Findings(model, command, params, records, summaries, best, advice, probed, probes)
    )
    write_atomically(path, lambda unfinished: unfinished.write_text(page, "utf-8", "replace"))
    print(f"The report is in {path}", file=sys.stderr)


def _has_model(options: flags.Given) -> bool:
    return options["method"] not in ("off", "lookup")


def _serving_flags(options: flags.Given) -> list[str]:
    def matters(name: str) -> bool:
        if name.startswith("draft") and name != "draft_tokens":
            return _has_model(options)
        return name != "trace" and (name, options[name]) != ("method", "auto")

    return flags.command_line({name: options[name] for name in filter(matters, options)})


def _split(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _settings(contender: str) -> flags.Given:
    # A colon that no name= follows belongs to a value, as in draft=tcp://host:port.
    method, *settings = re.split(r":(?=[\w-]+=)", contender)
    options = {"method": method}
    for setting in settings:
        options |= flags.parse_setting(setting, _PER_METHOD)
    Speculation(**flags.pick(options, Speculation))  # Any mistake shows before a model loads.
    SamplingParams(**flags.pick(options, SamplingParams))
    return options


def _peer(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise OptionError(f"--peer takes NAME=URL, as in llama=http://127.0.0.1:8080, not {text!r}")
    return name, url


def _peer_body(text: str) -> dict[str, Any]:
    try:
        return dict(checked("--peer-body", json.loads(text), dict[str, Any]))
    except json.JSONDecodeError as error:
        raise OptionError(f"--peer-body is not valid JSON: {error}") from None
