"""Builds a draft worker. Run as a module, this is the process that an engine starts for itself."""

import sys
from pathlib import Path

import msgspec

from foredraft._backends.backend import Placement, open_backend
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.ssd.listener import Listener
from foredraft._drafters.ssd.server import WorkerServer
from foredraft._runtime import resources
from foredraft._system import machine
from foredraft._system.process import exit_with_parent
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ForedraftError

WorkerArguments = tuple[str, Placement, int, int, int]  # build_server's, after the listener.


def build_server(
    listener: Listener,
    model: str,
    place: Placement,
    threads: int | None,
    kv_cache_tokens: int | None,
    prefix_cache_tokens: int | None,
    *,
    may_shrink: bool = False,
) -> WorkerServer:
    source = open_source(model)
    checkpoint, tokenizer = read_checkpoint(source), Tokenizer(source)
    backend = open_backend(place, threads or machine.usable_cores())
    context = checkpoint.config.max_context
    footprints = backend.footprints(checkpoint)
    tokens = resources.size_cache(footprints, context, kv_cache_tokens, may_shrink=may_shrink)
    prefix_cache_tokens = resources.prefix_cache_tokens(tokens, context, prefix_cache_tokens)
    draft = DraftModel(backend.load(checkpoint, tokens), prefix_cache_tokens)
    return WorkerServer(listener.socket, draft, model, tokenizer, 1 << 30)


def _main(arguments: str, address: str, parent: str) -> None:
    exit_with_parent(int(parent), Path(address.removeprefix("ipc://")).parent)
    try:
        with Listener(address, keys=None) as listener:
            # The engine sized the KV cache before this process took any memory, so it may shrink.
            settings = msgspec.json.decode(arguments, type=WorkerArguments)
            build_server(listener, *settings, may_shrink=True).serve_forever()
    except ForedraftError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
