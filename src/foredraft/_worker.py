"""Builds a draft worker. Run as a module, this is the process that an engine starts for itself."""

import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from foredraft import _machine, _resources
from foredraft._backends.native.model import NativeBackend
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.ssd.server import Listener, Server
from foredraft._errors import ForedraftError
from foredraft._model.checkpoint import read_checkpoint
from foredraft._model.source import open_source
from foredraft._options import Quantization
from foredraft._text.tokenizer import Tokenizer


def build_server(
    listener: Listener,
    model: str,
    quantize: Quantization | None,
    threads: int | None,
    kv_cache_tokens: int | None,
    prefix_cache_tokens: int | None,
) -> Server:
    source = open_source(model)
    checkpoint, tokenizer = read_checkpoint(source), Tokenizer(source)
    backend = NativeBackend(threads or _machine.usable_cores())
    context, footprint = checkpoint.description.max_context, backend.footprint(checkpoint, quantize)
    tokens = _resources.cache_tokens(
        [footprint], context, kv_cache_tokens, _machine.available_memory()
    )
    kept_tokens = _resources.kept_tokens(tokens, context, prefix_cache_tokens)
    draft = DraftModel(backend.load(checkpoint, quantize, tokens), kept_tokens)
    return Server(listener.socket, draft, model, tokenizer)


def _exit_with(parent: int, address: str) -> None:
    """A parent that is killed cleans nothing up, so its worker does."""
    while os.getppid() == parent:
        time.sleep(0.2)
    shutil.rmtree(Path(address.removeprefix("ipc://")).parent, ignore_errors=True)
    os._exit(0)


def _main(arguments: str, address: str, parent: str) -> None:
    threading.Thread(target=_exit_with, args=(int(parent), address), daemon=True).start()
    try:
        with Listener(address, keys=None) as listener:
            build_server(listener, *json.loads(arguments)).serve_forever()
    except ForedraftError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
