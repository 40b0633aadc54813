"""Mixed requests from many clients, some dropped and some malformed, against a running server.

python benchmarks/soak.py http://127.0.0.1:8000
"""

import argparse
import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any

import httpx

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
        return "/v1/completions", body | scoring | {"prompt": text}
    if "regex" not in body and rng.random() < 0.2:
        body |= {"tools": [_TOOL], "tool_choice": rng.choice(["auto", "required"])}
    messages = [{"role": "user", "content": text}]
    return "/v1/chat/completions", body | {"messages": messages, "logprobs": rng.random() < 0.2}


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
    if response.status_code == 503 and "overloaded" in text:
        await asyncio.sleep(0.05)
        return "overloaded"
    if response.status_code != (400 if is_malformed else 200):
        return f"status {response.status_code}: {text}"
    if is_malformed:
        return "refused"
    return "answered" if not body["stream"] or text.endswith("[DONE]\n\n") else f"broken: {text}"


async def soak(url: str, numbers: Iterable[int], clients: int) -> Counter[str]:
    ends: Counter[str] = Counter()

    async def client(queue: Iterator[int]) -> None:
        for number in queue:
            ends.update([await _send(http, number)])

    headers, queue = {"Content-Type": "application/json"}, iter(numbers)
    async with httpx.AsyncClient(base_url=url, headers=headers, trust_env=False) as http:
        await asyncio.gather(*(client(queue) for _ in range(clients)))
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()

    for first in range(0, args.requests, step := args.requests // 5):
        ends = asyncio.run(soak(args.url, range(first, first + step), args.clients))
        time.sleep(2)
        report = httpx.get(f"{args.url}/metrics", trust_env=False).text
        gauges = {name: float(value) for name, value in re.findall(r"^(\w+) (\S+)$", report, re.M)}
        print(
            f"{first + step} requests: {dict(ends)}; "
            f"{gauges['foredraft_cache_held_pages']:.0f} pages held, "
            f"{gauges['foredraft_preemptions_total']:.0f} preemptions, "
            f"{gauges['process_resident_memory_bytes'] / 1e6:.0f} MB resident",
            flush=True,
        )


if __name__ == "__main__":
    main()
