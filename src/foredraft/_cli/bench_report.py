"""foredraft bench --report: takes further measurements, and writes the page."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from foredraft._api.prompt_record import PromptRecord
from foredraft._cli import flags
from foredraft._system.atomic import check_writable, write_atomically
from foredraft._system.extras import require_extra
from foredraft._types.errors import OptionError
from foredraft._types.options import METHODS_WITH_A_MODEL, SamplingParams

if TYPE_CHECKING:
    from foredraft._bench.compare import Summary

_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")


def check_report(path: Path, prompts: Path | None, *, has_methods: bool) -> None:
    require_extra("report", "--report")
    check_writable(path)
    if not has_methods:
        raise OptionError("--report measures the model here, so it needs at least one method")
    if prompts and path.exists() and path.samefile(prompts):
        raise OptionError(f"--report would overwrite the prompts in {path}; choose another file")


def write_report(
    path: Path,
    model: str,
    methods: dict[str, flags.OptionValues],
    records: list[PromptRecord],
    params: SamplingParams,
    summaries: "list[Summary]",
    *,
    raw: bool,
) -> None:
    from foredraft._bench.measurements import Comparison, measure
    from foredraft._bench.methods import BenchMethod
    from foredraft._bench.report import ReportData, render

    parsed = {
        name: BenchMethod(model, *flags.split_options(options), options.get("temperature"))
        for name, options in methods.items()
    }
    comparison = Comparison(parsed, records, params, raw, summaries)
    measured = measure(comparison, lambda name: print(f"Measuring {name}", file=sys.stderr))
    serve = ["foredraft", "serve", model, *_serving_flags(methods[measured.subject])]
    command = ["foredraft", *(_CREDENTIALS.sub("", word) for word in sys.argv[1:])]
    page = render(ReportData(model, command, serve, comparison, measured))
    write_atomically(path, lambda unfinished: unfinished.write_text(page, "utf-8", "replace"))
    print(f"The report is in {path}", file=sys.stderr)


def _serving_flags(options: flags.OptionValues) -> list[str]:
    """Returns the flags for `foredraft serve`, without those that would have no effect."""
    if options["method"] not in METHODS_WITH_A_MODEL:
        options = flags.without_draft_model(options)

    def matters(name: str) -> bool:
        return name != "trace" and (name, options[name]) != ("method", "auto")

    return flags.command_line({name: options[name] for name in filter(matters, options)})
