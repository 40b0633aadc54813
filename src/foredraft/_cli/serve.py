"""foredraft serve"""

import logging
import os
import signal
import sys
from contextlib import closing
from typing import Annotated, Any

import typer

from foredraft._cli import flags
from foredraft._errors import OptionError
from foredraft._options import EngineOptions, Speculation
from foredraft._service import Service

_log = logging.getLogger("foredraft")

_KEY_VARIABLE = "FOREDRAFT_API_KEY"


@flags.with_flags(flags.names_of(EngineOptions, Speculation))
def serve(
    model: flags.ModelArgument,
    host: Annotated[str, typer.Option(help="0.0.0.0 is every interface.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help=f"Clients must send it. Unset, ${_KEY_VARIABLE}.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's, for clients.")] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Answers running and waiting.")] = 256,
    drain_seconds: Annotated[int, typer.Option(min=0, help="To finish in, on SIGTERM.")] = 60,
    **option_flags: Any,
) -> None:
    """Serve OpenAI's API."""
    # Imported here, so that the other commands start without a web framework.
    from foredraft._server.app import make_app
    from foredraft._server.host import Host
    from foredraft._server.listening import Server, is_loopback, listen

    given, key = flags.given(option_flags), _key(api_key)
    speculation = Speculation(**flags.pick(given, Speculation))
    options = EngineOptions(**flags.pick(given, EngineOptions))
    # uvicorn drains first, and then passes the signal on.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with listen(host, port) as listener, closing(Service(model, speculation, options)) as service:
        if not (key or is_loopback(listener)):
            _log.warning("Anyone who can reach %s can use this server; consider --api-key", host)
        app = make_app(Host(service, name or model, max_queue), key)
        Server(app, drain_seconds, cut_off=service.close).run([listener])


def _key(flag: str | None) -> bytes | None:
    """An empty one is most likely a variable that was never set, and must not open the server."""
    key = os.environ.get(_KEY_VARIABLE) if flag is None else flag
    if key is not None and not key.strip():
        raise OptionError(f"the API key is empty; give one, or unset --api-key and {_KEY_VARIABLE}")
    return None if key is None else os.fsencode(key.strip())
