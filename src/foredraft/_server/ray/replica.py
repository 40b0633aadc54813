"""A Ray Serve replica, which runs one engine behind the routes of `foredraft serve`."""

import asyncio
from typing import Any

from fastapi import FastAPI
from ray import serve

from foredraft._runtime.service import Service
from foredraft._server.api_key import read_key
from foredraft._server.app import make_app
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.model_names import ModelNames
from foredraft._server.origins import OriginPolicy, read_origins
from foredraft._server.ray.config import RayConfig


class Replica:
    _service: Service | None = None

    async def __init__(self, config: RayConfig, key: bytes | None) -> None:  # type: ignore[misc]
        model, server = config.deployment.model, config.server
        self._service = await asyncio.to_thread(Service, model, config.speculation, config.options)
        engine = AsyncEngine(
            self._service,
            ModelNames.of(model, server.name),
            server.max_queue,
            inline_reasoning=server.inline_reasoning,
        )
        origins = OriginPolicy(read_origins(server.allow_origin), guards_loopback=not key)
        self._app = make_app(engine, key, origins)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Raises if the engine has failed, as when a rank dies. Ray then replaces the replica."""
        if self._service:
            self._service.check_health()

    def __del__(self) -> None:
        if self._service:
            self._service.close()


def deploy(config: RayConfig) -> serve.Application:
    read_origins(config.server.allow_origin)  # A mistake fails here, before a model is loaded.
    deployment: Any = serve.deployment(
        serve.ingress()(Replica),
        name="foredraft",
        num_replicas=config.deployment.replicas,
        ray_actor_options=config.resources,
        max_ongoing_requests=config.server.max_queue,
        # Ray holds requests back from full replicas, and by default would queue any number.
        max_queued_requests=config.server.max_queue,
        backpressure_config={"retry_after_s": 1},
        graceful_shutdown_timeout_s=config.server.drain_seconds,
    )
    # The key is read here, and not in each replica. Otherwise a replica on a host that lacks the
    # environment variable would serve without a key.
    bound: serve.Application = deployment.bind(config, read_key(config.server.api_key))
    return bound
