"""foredraft serve"""

import gc
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated, Any

import typer

from foredraft._cli import flags
from foredraft._types.options import EngineOptions, ServerOptions, Speculation

_log = logging.getLogger("foredraft")


@flags.with_flags(flags.names_of(EngineOptions, Speculation))
def serve(
    model: flags.ModelArgument,
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 is every interface.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free port.")
    ] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=flags.help_of("api_key"))
    ] = ServerOptions.api_key,
    name: Annotated[str | None, typer.Option(help=flags.help_of("name"))] = ServerOptions.name,
    max_queue: Annotated[
        int, typer.Option(min=1, help=flags.help_of("max_queue"))
    ] = ServerOptions.max_queue,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help=flags.help_of("drain_seconds"))
    ] = ServerOptions.drain_seconds,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help=flags.help_of("allow_origin"))
    ] = None,
    inline_reasoning: Annotated[
        bool, typer.Option("--inline-reasoning", help=flags.help_of("inline_reasoning"))
    ] = ServerOptions.inline_reasoning,
    **option_flags: Any,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    with _frozen_imports():
        from foredraft._runtime.service import Service
        from foredraft._server.api_key import read_key
        from foredraft._server.async_engine import AsyncEngine
        from foredraft._server.listening import DrainingServer, is_loopback, listen, url_of
        from foredraft._server.model_names import ModelNames
        from foredraft._server.origins import OriginPolicy, read_origins

    given, key = flags.given(option_flags), read_key(api_key)
    allowed = read_origins(allow_origin or ())
    speculation, options = flags.split_options(given)
    # This interrupts a load. After the load, the server first lets running requests finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(host, port) as listener, ExitStack() as stack:
        url = url_of(listener)
        origins = OriginPolicy(allowed, guards_loopback=not key and is_loopback(listener))
        server = DrainingServer(key, origins, max_queue, drain_seconds)
        serving = stack.enter_context(server.running(listener))
        _log.info("Until the model is loaded, %s answers 503", url)
        service = stack.enter_context(closing(Service(model, speculation, options)))
        if not (key or is_loopback(listener)):
            _log.warning("Anyone who can reach %s can use this server; consider --api-key", host)
        names = ModelNames.of(model, name)
        engine = AsyncEngine(service, names, max_queue, inline_reasoning=inline_reasoning)
        gc.freeze()  # A full collection stops every thread, and need not scan what is loaded.
        # The event loop and the engine wait this long for the GIL whenever another thread has it.
        sys.setswitchinterval(0.001)
        server.serve_until_signal(engine, serving, url)


@contextmanager
def _frozen_imports() -> Iterator[None]:
    """Imports make many lasting objects, which the garbage collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
