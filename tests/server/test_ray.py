"""Replicas on Ray Serve, all on loopback."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import openai
import psutil
import pytest
from support.checkpoints import random_checkpoint
from support.engines import eventually

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._server.ray.config import RayConfig
from foredraft._system import machine
from foredraft.ray import application

DRIVER = """
import functools, json, sys, ray
from ray import serve
from foredraft.ray import application

def stay_on_loopback():  # Each replica's gRPC port is on every interface, with no setting for it.
    from grpc.aio._server import Server
    bind = Server.add_insecure_port
    Server.add_insecure_port = lambda self, at: bind(self, at.replace("[::]", "127.0.0.1"))

# By default, Ray would take ten seconds to notice a dead replica.
serve.deployment = functools.partial(serve.deployment, health_check_period_s=1)

port, folder, args = json.loads(sys.argv[1])
ray.init(
    "local",  # By default, it would join a cluster that is already running.
    num_cpus=2, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder,
    runtime_env={"worker_process_setup_hook": stay_on_loopback},
)
serve.start(http_options={"host": "127.0.0.1", "port": port})
serve.run(application(args))
open(folder + "/ready", "w").close()
sys.stdin.read()
ray.shutdown()
"""
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def cluster(draft, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray asks the clouds' metadata addresses where it is, statistics or not.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    target = random_checkpoint(home / "target", max_position_embeddings=200_000)
    env = os.environ | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback.
        "RAY_enable_worker_prestart": "0",  # These two start processes that nothing here uses.
        "RAY_prestart_worker_first_driver": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    args = {"model": str(target), "draft": str(draft), "replicas": "2", "threads": "1"}
    args |= {"name": "tiny", "api_key": "key", "speculation": "chain", "draft_tokens": "2"}
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # Its sockets need a short path.
        subprocess.Popen(
            [sys.executable, "-c", DRIVER, json.dumps([port, folder, args])],
            env=env,
            stdin=subprocess.PIPE,
        ) as driver,
        openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
        httpx.Client(
            base_url=url, headers={"Authorization": "Bearer key"}, trust_env=False
        ) as http,
    ):
        eventually(lambda: Path(folder, "ready").exists() or driver.poll() is not None, 300)
        assert driver.poll() is None, "the cluster did not start"
        yield SimpleNamespace(
            driver=psutil.Process(driver.pid), client=client, http=http, target=target
        )


@pytest.fixture(scope="module")
def expected(cluster):
    with LLM(cluster.target, speculation="off", max_context=256) as llm:
        return llm.chat(MESSAGES, SamplingParams(max_tokens=30, temperature=1, seed=3))[0].text


def streamed(cluster):
    chunks = cluster.client.chat.completions.create(
        model="tiny", messages=MESSAGES, max_tokens=30, seed=3, stream=True
    )
    return [chunk.choices[0].delta.content or "" for chunk in chunks]


def replicas(cluster):
    children = cluster.driver.children(recursive=True)
    return [each for each in children if each.name().startswith("ray::ServeRepl")]


def by_replica(cluster, name):
    """A metric from each. Ray picks who answers, so a histogram's time of creation tells which.

    Their processes' start times may be equal, since the kernel counts them in ticks of 10 ms.
    """
    values = {}

    def ask():
        lines = cluster.http.get("/metrics").text.splitlines()
        sample = dict(line.rsplit(" ", 1) for line in lines if line and line[0] != "#")
        values[sample["foredraft_answer_seconds_created"]] = float(sample[f"foredraft_{name}"])
        return len(values) == 2

    eventually(ask, 120)
    return list(values.values())


@pytest.mark.long
def test_both_replicas_stream_the_librarys_text(cluster, expected):
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(streamed, [cluster] * 40))
    assert {"".join(pieces) for pieces in streams} == {expected}
    assert min(map(len, streams)) > 3
    assert min(by_replica(cluster, "generated_tokens_total")) > 0
    assert min(by_replica(cluster, "accepted_total")) > 0
    assert cluster.http.get("/health").status_code == 200
    assert cluster.http.get("/v1/models", headers={"Authorization": "Bearer no"}).status_code == 401


@pytest.mark.long
def test_everything_listens_on_loopback(cluster):
    processes = [cluster.driver, *cluster.driver.children(recursive=True)]
    sockets = [(p.name(), *each.laddr) for p in processes for each in p.net_connections("tcp")]
    loopback = ("127.0.0.1", "::ffff:127.0.0.1", "::1")
    assert len(sockets) > 10
    assert [each for each in sockets if each[1] not in loopback] == []


@pytest.mark.long
def test_a_client_that_leaves_cancels_its_request(cluster):
    endless = {"model": "tiny", "prompt": "a", "max_tokens": 190_000}
    with cluster.client.completions.create(
        **endless, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        assert sorted(by_replica(cluster, "running")) == [0, 1]
    eventually(lambda: by_replica(cluster, "running") == [0, 0], 30)


@pytest.mark.long
def test_a_killed_replica_is_replaced_while_the_other_serves(cluster, expected):
    victim, survivor = replicas(cluster)
    victim.kill()
    victim.wait()
    # A request that Ray had already given to the dead one fails, and OpenAI's client tries again.
    patient = SimpleNamespace(client=cluster.client.with_options(max_retries=2))
    assert ["".join(streamed(patient)) for _ in range(6)] == [expected] * 6
    assert len(by_replica(cluster, "running")) == 2
    assert survivor in replicas(cluster)
    assert len(set(replicas(cluster)) - {victim}) == 2


def test_a_replica_has_the_short_name_and_the_hints_under_its_prefix(target):
    from foredraft._server.ray.replica import Replica

    async def get(*paths):
        replica = Replica.__new__(Replica)  # Ray awaits the constructor in this way.
        await replica.__init__(RayConfig.of({"model": str(target), "threads": 1}), None)
        transport = httpx.ASGITransport(replica.__serve_build_asgi_app__(), root_path="/llm")
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            return [(await client.get(path)).json() for path in paths]

    models, mistake = asyncio.run(get("/llm/v1/models", "/llm/models"))
    assert [card["id"] for card in models["data"]] == [str(target), target.name]
    assert "add /v1" in mistake["error"]["message"]


def test_rays_router_answers_503_once_its_queue_is_full():
    from ray.serve._private.http_util import get_http_response_status
    from ray.serve._private.router import RouterMetricsManager
    from ray.serve.exceptions import BackPressureError

    config = application({"model": "any", "max_queue": 3})._bound_deployment._deployment_config

    def assign(queued):
        router = mock.Mock(_deployment_config=config, num_queued_requests=queued)
        with RouterMetricsManager.wrap_request_assignment(router, mock.Mock()):
            pass

    assign(2)
    with pytest.raises(BackPressureError) as caught:
        assign(3)
    status = get_http_response_status(caught.value, None, "id")
    assert (status.code, status.headers) == (503, [(b"retry-after", b"1")])


@pytest.mark.parametrize(
    ("args", "cpus", "gpus"),
    [
        ({}, 16, 0),
        ({"replicas": 4}, 4, 0),
        ({"threads": "6", "draft-threads": "2"}, 8, 0),
        ({"replicas": 2, "speculation": "ssd"}, 8, 0),
        ({"threads": 3, "draft": "tcp://127.0.0.1:7070"}, 3, 0),
        ({"device": "cuda"}, 1, 1),
        ({"device": "cuda", "draft_device": "cuda:1"}, 2, 2),
        ({"device": "cuda", "draft_device": "cpu", "draft_threads": 4}, 5, 1),
        ({"device": "cuda", "draft_backend": "native"}, 16, 1),
        ({"device": "cuda", "tensor_parallel": "4", "draft_device": "cuda:4"}, 5, 5),
        # The draft model shares a GPU with the target, so there is no worker to reserve for.
        ({"device": "cuda", "draft_device": "cuda:0"}, 1, 1),
        ({"device": "cuda", "tensor_parallel": 2, "draft_device": "cuda:1"}, 2, 2),
        ({"device": "cuda", "draft_device": "cuda", "draft_threads": 4}, 1, 1),
        # The core that feeds the worker's GPU comes out of the replica's share.
        ({"replicas": 2, "draft_device": "cuda"}, 8, 1),
        ({"speculation": "lookup", "draft_device": "cuda"}, 16, 0),
    ],
)
def test_a_replica_reserves_for_its_target_and_its_drafter(monkeypatch, args, cpus, gpus):
    monkeypatch.setattr(machine, "usable_cores", lambda: 16)
    assert RayConfig.of({"model": "any"} | args).resources == {"num_cpus": cpus, "num_gpus": gpus}


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({}, "model is missing"),
        ({"model": "any", "replica": 2}, "no argument 'replica'"),
        ({"model": "any", "replicas": "0"}, "replicas cannot be"),
        ({"model": "any", "quantize": "int3"}, "expected one of"),
        ({"model": "any", "trace": "file"}, "cannot share a trace"),
    ],
)
def test_bad_arguments_are_refused(args, problem):
    with pytest.raises(ForedraftError, match=problem):
        RayConfig.of(args)
