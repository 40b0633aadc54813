"""Shows that hostile clients cannot crash a server, fill its memory or hold up plain requests.

    PYTHONPATH=tests python -m support.modern build/modern
    python benchmarks/soak.py build/modern [flags of foredraft serve]

It starts a server on loopback for each of two runs. Requests come at a fixed rate, whatever became
of earlier ones. Of every ten, seven are plain and timed, and the rest are a mixture of every
feature, some malformed or dropped. In the second run, one of those three is a hostile client.

The server is told that little memory is available, so that its budget is tight enough to be broken.
"""

import argparse
import asyncio
import json
import math
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import httpx
import numpy as np
import psutil

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_HOSTILE_KINDS = ("deaf", "silent", "unfinished", "grammar", "oversized")
_MAX_SLOWDOWN = 3
_WARM_UP_REQUESTS = 40
_DEADLINE_SECONDS = 150  # By then, the server must have closed every hostile client's connection.
_LAUNCHER = """
import sys
from foredraft._cli import main
from foredraft._system import machine

available = int(sys.argv.pop(1)) * 10**6
machine.available_memory = lambda: available
main()
"""
_HELLO = [{"role": "user", "content": "Hello"}]
_WORDS = ["river", "stone", "why", "count", "the", "blue", "seven", "and", "explain", "a", "map"]
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
_TOOL = {"type": "function", "function": {"name": "count", "parameters": _SCHEMA}}
_MALFORMED = [b"{", b"[" * 9999, b'{"n": 999}', b'{"prompt": "a", "regex": "("}', b'{"audio": 1}']


def mixed_request(rng: Random) -> tuple[str, dict[str, Any]]:
    shared = " ".join(Random(rng.randrange(4)).choices(_WORDS, k=rng.choice([0, 40])))
    text = " ".join([shared, *rng.choices(_WORDS, k=rng.randint(1, 12))])
    body: dict[str, Any] = {
        "max_tokens": rng.randint(1, 24),
        "temperature": rng.choice([0, 1]),
        "stream": rng.random() < 0.5,
    }
    extras: list[dict[str, Any]] = [
        {},
        {"n": 2, "seed": 1},
        {"stop": ["."], "frequency_penalty": 1},
        {"regex": f"[a-z ]{{1,{rng.randint(5, 500)}}}"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ]
    body |= rng.choice(extras)
    if rng.random() < 0.4:
        scoring = {"echo": True, "logprobs": 2} if rng.random() < 0.3 else {}
        return _TEXT, body | scoring | {"prompt": text}
    if "regex" not in body and rng.random() < 0.2:
        body |= {"tools": [_TOOL], "tool_choice": rng.choice(["auto", "required"])}
    messages = [{"role": "user", "content": text}]
    return _CHAT, body | {"messages": messages, "logprobs": rng.random() < 0.2}


async def _send(http: httpx.AsyncClient, number: int) -> str:
    """One request in ten is malformed, and two are dropped. Says how it ended."""
    rng = Random(number)
    route, body = mixed_request(rng)
    is_malformed, is_dropped = number % 10 == 0, number % 10 in (1, 2)
    if is_dropped:
        body |= {"max_tokens": 300, "min_tokens": 300}
    content = rng.choice(_MALFORMED) if is_malformed else json.dumps(body).encode()
    wait = rng.random() if is_dropped and not body["stream"] else 600
    try:
        async with http.stream(
            "POST", route, content=content, timeout=httpx.Timeout(600, read=wait)
        ) as response:
            if is_dropped and response.is_success:
                await anext(response.aiter_bytes())
                return "dropped"
            text = (await response.aread()).decode()
    except httpx.ReadTimeout:
        return "dropped" if is_dropped else "timed out"
    except httpx.TransportError as error:
        return type(error).__name__
    if response.status_code == 503 and "overloaded" in text:
        await asyncio.sleep(0.05)
        return "overloaded"
    if response.status_code != (400 if is_malformed else 200):
        return f"status {response.status_code}: {text}"
    if is_malformed:
        return "refused"
    return "answered" if not body["stream"] or text.endswith("[DONE]\n\n") else f"broken: {text}"


def _client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        base_url=url,
        headers={"Content-Type": "application/json"},
        timeout=600,
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
    )


async def soak(url: str, numbers: Iterable[int], clients: int) -> Counter[str]:
    """Sends only mixed requests, each client one after another, and counts how they ended."""
    ends: Counter[str] = Counter()

    async def client(queue: Iterator[int]) -> None:
        for number in queue:
            ends.update([await _send(http, number)])

    queue = iter(numbers)
    async with _client(url) as http:
        await asyncio.gather(*(client(queue) for _ in range(clients)))
    return ends


def _slow_grammar(number: int) -> dict[str, Any]:
    """No two are the same, so a cache of refusals does not make them free."""
    if number % 3 == 0:
        return {"regex": f"((a{{1000}}){{1000}}){{{1000 + number}}}"}
    parameters: dict[str, Any] = {
        "properties": {f"n{number}": {"type": "integer", "multipleOf": 999983 - 2 * number}}
    }
    if number % 3 == 2:
        chain: dict[str, Any] = {"d150": {"const": number}}
        for link in range(150):
            schema: dict[str, Any] = {"$ref": f"#/$defs/d{link + 1}"}
            for _ in range(25):
                schema = {"items": schema}
            chain[f"d{link}"] = schema
        parameters = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain}
    function = {"name": "slow", "parameters": {"type": "object", **parameters}}
    return {"tools": [{"type": "function", "function": function}]}


def _oversized(number: int) -> tuple[str, bytes]:
    size = 4_000_000 + number
    if number % 5 == 4:  # It has few enough tokens, but would take 360 MB to tokenize.
        return _TEXT, b'{"prompt": "%s"}' % (b" " * size)
    if number % 5 == 0:
        return _TEXT, b'{"prompt": "%s"}' % (b"7" * size)
    if number % 5 == 1:
        return _CHAT, b'{"messages": [{"role": "user", "content": "%s"}]}' % (b"7" * size)
    if number % 5 == 2:
        return _TEXT, b'{"prompt": "%s"}' % (b"qzxj" * (size // 4))
    return _TEXT, b'{"prompt": [%s[]]}' % (b"[]," * (size // 3))


class _Clients:
    """Each method is one kind of client. It takes a number, and says how its request ended."""

    def __init__(self, http: httpx.AsyncClient, sockets: ExitStack) -> None:
        self._http = http
        self._sockets = sockets  # They stay open until the run ends.

    async def plain(self, number: int) -> str:
        text = " ".join(Random(number).choices(_WORDS, k=8))
        body = {"prompt": text, "seed": number, "max_tokens": 8, "ignore_eos": True}
        return await self._post(_TEXT, json.dumps(body).encode(), {200: "answered"})

    async def mixed(self, number: int) -> str:
        return await _send(self._http, number)

    async def deaf(self, number: int) -> str:
        """Asks for more than the kernel's buffers hold, and reads none of it."""
        body = {"messages": _HELLO, "n": 4, "max_tokens": 128, "ignore_eos": True}
        body |= {"logprobs": True, "top_logprobs": 20, "stream": number % 2 == 0}
        data = json.dumps(body).encode()
        await self._upload(len(data), data)
        return "opened"

    async def silent(self, number: int) -> str:
        for _ in range(50):
            await self._connect()
        return "opened"

    async def unfinished(self, number: int) -> str:
        data = b'{"user": "' + b"a" * 4_000_000
        for _ in range(5):
            await self._upload(len(data) + 2, data)
        return "opened"

    async def grammar(self, number: int) -> str:
        """Every other client leaves after a second."""
        body = json.dumps({"messages": _HELLO, "max_tokens": 8} | _slow_grammar(number)).encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if number % 2 else None):
                return await self._post(_CHAT, body, {200: "answered", 400: "refused"})
        return "dropped"

    async def oversized(self, number: int) -> str:
        return await self._post(*_oversized(number), {400: "refused"})

    async def _post(self, route: str, body: bytes, expected: dict[int, str]) -> str:
        response = await self._http.post(route, content=body)
        if response.status_code == 503 and "overloaded" in response.text:
            return "overloaded"
        return expected.get(response.status_code, f"status {response.status_code}: {response.text}")

    async def _connect(self) -> socket.socket:
        connection = self._sockets.enter_context(socket.socket())
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        address = self._http.base_url.host, self._http.base_url.port
        await asyncio.get_running_loop().sock_connect(connection, address)
        return connection

    async def _upload(self, length: int, data: bytes) -> None:
        head = f"POST {_CHAT} HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\n"
        head += f"Content-Length: {length}\r\n\r\n"
        connection = await self._connect()
        with suppress(ConnectionError):  # The server may close it to make room.
            await asyncio.get_running_loop().sock_sendall(connection, head.encode() + data)


@dataclass
class _Run:
    ends: Counter[tuple[str, str]] = field(default_factory=Counter)  # By the client's kind.
    latencies: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    connections_left: int = 0
    exit_status: int | None = None
    log: str = ""

    def percentile(self, percent: int) -> float:
        return float(np.percentile(self.latencies, percent, method="higher"))

    @property
    def budget_bytes(self) -> int:
        found = re.search(r"Memory budget: (\d+) MB", self.log)
        return int(found[1]) * 10**6 if found else 0

    @property
    def failures(self) -> int:
        """Counts errors on the server's side other than overload, and any other wrong ending."""
        good = ("answered", "refused", "dropped", "overloaded", "opened")
        return sum(count for (_, end), count in self.ends.items() if end not in good)


def _schedule(requests: int, hostile: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yields each request's kind of client and its number."""
    for index in range(requests):
        group, place = divmod(index, 10)
        if place == 0 and hostile:
            yield hostile[group % len(hostile)], group // len(hostile)
        elif place in (0, 3, 6):
            yield "mixed", 3 * group + place // 3
        else:
            yield "plain", index


async def _offer(
    url: str, schedule: Iterable[tuple[str, int]], rate: float, run: _Run, pid: int
) -> None:
    async def send(kind: str, number: int, due: float) -> None:
        try:
            end = await getattr(clients, kind)(number)
        except (httpx.TransportError, OSError) as error:
            end = type(error).__name__
        run.ends[kind, end] += 1
        if kind == "plain":  # One that was turned away counts as the slowest.
            run.latencies.append(time.monotonic() - due if end == "answered" else math.inf)

    with ExitStack() as sockets:
        async with _client(url) as http, asyncio.TaskGroup() as tasks:
            clients, start = _Clients(http, sockets), time.monotonic()
            for index, (kind, number) in enumerate(schedule):
                due = start + index / rate
                await asyncio.sleep(due - time.monotonic())
                tasks.create_task(send(kind, number, due))
        for _ in range(_DEADLINE_SECONDS):
            await asyncio.sleep(1)
            connections = psutil.Process(pid).net_connections("tcp")
            run.connections_left = sum(each.status != psutil.CONN_LISTEN for each in connections)
            if not run.connections_left:
                break


def _tree_bytes(pid: int) -> int:
    """Sums the proportional set sizes, which count a shared page once."""
    total = 0
    with suppress(psutil.Error):
        server = psutil.Process(pid)
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


@contextmanager
def _server(arguments: Sequence[str], run: _Run) -> Iterator[tuple[int, str]]:
    """Yields the server's process id and URL."""
    command = [sys.executable, "-c", _LAUNCHER, *arguments]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (found := re.search(r"Listening on (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(f"The server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield process.pid, found[1]
            if process.poll() is None:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(90)
            run.exit_status, run.log = process.poll(), log.read_text()
        finally:
            process.kill()


async def _measure(
    arguments: Sequence[str], schedule: Iterable[tuple[str, int]], rate: float
) -> _Run:
    run = _Run()
    with _server(arguments, run) as (pid, url):
        await soak(url, range(-_WARM_UP_REQUESTS, 0), clients=4)
        offering = asyncio.create_task(_offer(url, schedule, rate, run, pid))
        while not offering.done():
            run.peak_bytes = max(run.peak_bytes, await asyncio.to_thread(_tree_bytes, pid))
            await asyncio.wait([offering], timeout=0.2)
        await offering
    return run


def _check(is_good: bool, line: str) -> bool:
    print(f"  {'ok  ' if is_good else 'FAIL'} {line}", flush=True)
    return is_good


def _report(title: str, run: _Run) -> bool:
    print(title)
    for (kind, end), count in sorted(run.ends.items()):
        print(f"       {count} {kind}: {end}")
    statuses = Counter(re.findall(r"^/v1/\S+ (\d+) in", run.log, re.M))
    print(f"       statuses in the log, with the warm-up's: {dict(sorted(statuses.items()))}")
    p50, p99 = 1000 * run.percentile(50), 1000 * run.percentile(99)
    print(f"       plain requests: p50 {p50:.0f} ms, p99 {p99:.0f} ms")
    tracebacks = run.log.count("Traceback") + run.log.count("A request failed")
    errors = sum(count for status, count in statuses.items() if status >= "500" and status != "503")
    checks = [
        _check(
            run.exit_status == 0 and not tracebacks,
            f"exit status {run.exit_status} on SIGTERM; {tracebacks} tracebacks",
        ),
        _check(
            not (errors or run.failures),
            f"{errors} 5xx other than overload; {run.failures} wrong endings",
        ),
        _check(not run.connections_left, f"{run.connections_left} connections never closed"),
        _check(
            run.peak_bytes <= run.budget_bytes,
            f"peak memory {run.peak_bytes / 1e6:.0f} MB; budget {run.budget_bytes / 1e6:.0f} MB",
        ),
    ]
    return all(checks)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000, help="in each run")
    parser.add_argument("--rate", type=float, default=5, help="requests a second")
    parser.add_argument("--memory", type=int, default=1500, help="MB available to the server")
    parser.add_argument("--hostile", nargs="+", choices=_HOSTILE_KINDS, default=_HOSTILE_KINDS)
    args, flags = parser.parse_known_args()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_descriptors, 10_000), most_descriptors))

    runs, checks, arguments = [], [], [str(args.memory), "serve", args.model, "--verbose", *flags]
    for title, hostile in (("Without hostile clients", ()), ("With them", args.hostile)):
        schedule = _schedule(args.requests, hostile)
        runs.append(asyncio.run(_measure(arguments, schedule, args.rate)))
        checks.append(_report(title, runs[-1]))
    calm, attacked = runs
    p50, p99 = (attacked.percentile(percent) / calm.percentile(percent) for percent in (50, 99))
    print("Plain requests' latency, with over without")
    is_quick = p99 <= _MAX_SLOWDOWN and math.isfinite(calm.percentile(99))
    checks.append(_check(is_quick, f"p50 {p50:.2f}, p99 {p99:.2f}; at most {_MAX_SLOWDOWN} at p99"))
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()
