"""The foredraft command. Subcommands import the engine only when they run, so --help is quick."""

import logging
import sys
from typing import Annotated

import typer

import foredraft
from foredraft._cli import progress_bars
from foredraft._cli.bench import bench
from foredraft._cli.chat import chat
from foredraft._cli.distill import distill
from foredraft._cli.generate import generate
from foredraft._cli.help import FIRST_STEPS, GroupedCommand
from foredraft._cli.pull import pull
from foredraft._cli.serve import serve
from foredraft._cli.worker import draft_keys, draft_worker
from foredraft._system import progress
from foredraft._types.errors import ForedraftError

app = typer.Typer(
    help="Language model inference that drafts ahead.",
    epilog=FIRST_STEPS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, chat, serve, pull, bench, distill, draft_worker, draft_keys):
    app.command(cls=GroupedCommand)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("foredraft", foredraft.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


class _StandardErrorHandler(logging.Handler):
    """A progress bar replaces sys.stderr while it is shown, to keep other lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.StreamHandler(sys.stderr).emit(record)


def main() -> None:
    progress.display = progress_bars.bar if sys.stderr and sys.stderr.isatty() else None
    log = logging.getLogger("foredraft")
    log.addHandler(_StandardErrorHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="foredraft")
    except ForedraftError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
