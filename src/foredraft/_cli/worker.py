"""foredraft draft-worker, and foredraft draft-keys"""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from foredraft._cli import flags
from foredraft._system.process import relayed_log
from foredraft._types.errors import OptionError
from foredraft._types.options import EngineOptions

_log = logging.getLogger("foredraft")


def draft_worker(
    model: flags.ModelArgument,
    listen: Annotated[
        str, typer.Option(help="The address to listen on. Port 0 takes a free port.")
    ] = "tcp://127.0.0.1:7070",
    key: Annotated[str | None, typer.Option(help="The worker's key file from draft-keys.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback without keys.")
    ] = False,
    quantize: Annotated[
        str | None,
        typer.Option(
            help=flags.help_of("draft_quantize"), metavar=flags.metavar_of("draft_quantize")
        ),
    ] = EngineOptions.draft_quantize,
    device: Annotated[
        str, typer.Option(help=flags.help_of("draft_device"))
    ] = EngineOptions.draft_device,
    backend: Annotated[
        str,
        typer.Option(
            help=flags.help_of("draft_backend"), metavar=flags.metavar_of("draft_backend")
        ),
    ] = EngineOptions.draft_backend,
    cuda_graphs: Annotated[
        bool, typer.Option(help=flags.help_of("cuda_graphs"))
    ] = EngineOptions.cuda_graphs,
    threads: Annotated[
        int | None, typer.Option(help="CPU threads. If unset, all usable cores.")
    ] = EngineOptions.threads,
    kv_cache_tokens: Annotated[
        int | None, typer.Option(help=flags.help_of("kv_cache_tokens"))
    ] = EngineOptions.kv_cache_tokens,
    prefix_cache_tokens: Annotated[
        int | None, typer.Option(help=flags.help_of("prefix_cache_tokens"))
    ] = EngineOptions.prefix_cache_tokens,
    weight_cache: Annotated[
        str | None, typer.Option(help=flags.help_of("weight_cache"))
    ] = EngineOptions.weight_cache,
) -> None:
    """Run a draft model for engines on other hosts. The worker sees their prompts and answers."""
    from foredraft._checkpoint.checkpoint import read_checkpoint
    from foredraft._checkpoint.source import open_source
    from foredraft._drafters.ssd import sockets
    from foredraft._drafters.ssd.keys import read_keys
    from foredraft._drafters.ssd.listener import Listener
    from foredraft._runtime.placement import PlacementPolicy
    from foredraft._runtime.summary import describe_model
    from foredraft._runtime.worker import build_worker
    from foredraft._system.machine import usable_cores

    words = {"draft_quantize": quantize, "draft_backend": backend, "weight_cache": weight_cache}
    options = EngineOptions(
        **flags.given(words),
        draft_device=device,
        cuda_graphs=cuda_graphs,
        threads=threads,
        kv_cache_tokens=kv_cache_tokens,
        prefix_cache_tokens=prefix_cache_tokens,
    )
    address = sockets.tcp_address(listen)
    check_exposure(address, has_key=key is not None, insecure=insecure)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Listener(address, None if key is None else read_keys(key, "worker")) as listener:
        with _announcing(listener.address):
            checkpoint = read_checkpoint(open_source(model))
            placement = PlacementPolicy(options).place_draft(checkpoint, prefers_own_gpu=True)
            server, budget = build_worker(
                listener, model, placement, threads, kv_cache_tokens, prefix_cache_tokens
            )
        budget.log()
        _log.info("Ready: %s.", describe_model(checkpoint, placement, threads or usable_cores()))
        if placement.backend != "native" and options.weight_cache not in ("auto", None):
            _log.warning("The option weight_cache has no effect on the torch back end")
        server.serve_forever()


@contextmanager
def _announcing(address: str) -> Iterator[None]:
    """Logs the address once the worker has loaded, and only then what was logged meanwhile.

    Scripts wait for the first line, and read the address from it.
    """
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    try:
        with ExitStack() as filters:
            for logger in (_log, relayed_log):  # A filter does not see a child logger's records.
                logger.addFilter(hold)
                filters.callback(logger.removeFilter, hold)
            yield
        _log.info("Listening on %s", address)
    finally:
        for record in held:
            _log.handle(record)


def check_exposure(address: str, *, has_key: bool, insecure: bool) -> None:
    from foredraft._drafters.ssd import sockets

    if has_key and insecure:
        raise OptionError("--insecure means without keys; give it or --key, not both")
    if not (has_key or insecure or sockets.is_loopback(address)):
        raise OptionError(
            f"on {address}, anyone on the network could use this worker and read its traffic; "
            "make keys with `foredraft draft-keys DIR` and add --key, or add --insecure"
        )


def draft_keys(
    folder: Annotated[Path, typer.Argument(help="The folder to write the key files to.")],
) -> None:
    """Make the keys with which a worker and its engines authenticate each other."""
    from foredraft._drafters.ssd.keys import write_keys

    worker_file, engine_file = write_keys(folder)
    print(f"For the worker:   --key {worker_file}\nFor its engines:  --draft-key {engine_file}")
