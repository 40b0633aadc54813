"""Times servers from the start of their process to the first 200 from /health, in turns.

    python benchmarks/start_up.py \\
        'second=foredraft serve model.gguf --port {port}' \\
        'first=foredraft serve model.gguf --port {port} --weight-cache {empty}' \\
        'llama.cpp=llama-server -m model.gguf --port {port}'

{port} becomes a free port on loopback, and {empty} a new folder that is removed after the run.
Each command first runs once untimed, which brings its files into the page cache.
"""

import argparse
import http.client
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.01


def free_port() -> int:
    with socket.create_server((_HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def is_healthy(port: int, timeout: float) -> bool:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=timeout)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def seconds_to_start(command: str, timeout: float, scratch: str | None) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as empty, tempfile.TemporaryFile() as log:
        port = free_port()
        words = [
            word.replace("{port}", str(port)).replace("{empty}", empty)
            for word in shlex.split(command)
        ]
        started = time.perf_counter()
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server:
            try:
                while server.poll() is None and time.perf_counter() < started + timeout:
                    if is_healthy(port, timeout):
                        return time.perf_counter() - started
                    time.sleep(_POLL_SECONDS)
            finally:
                server.terminate()
                try:
                    server.wait(30)
                except subprocess.TimeoutExpired:
                    server.kill()
        log.seek(0)
        sys.exit(f"{command} was never ready:\n{log.read()[-2000:].decode(errors='replace')}")


def named_command(text: str) -> tuple[str, str]:
    name, _, command = text.partition("=")
    if "{port}" not in command:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=COMMAND with {{port}} in it")
    return name, command


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commands", nargs="+", type=named_command, metavar="NAME=COMMAND")
    parser.add_argument("--runs", type=int, default=5, help="timed runs of each command")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for a server")
    parser.add_argument("--scratch", help="where {empty} is made, if not in the temporary folder")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    times: list[list[float]] = [[] for _ in args.commands]
    try:
        for _run in range(1 + args.runs):
            for (_, command), seconds in zip(args.commands, times, strict=True):
                seconds.append(seconds_to_start(command, args.timeout, args.scratch))
    except OSError as error:
        sys.exit(str(error))
    print("| Server | Median | Least | Most |\n| --- | --- | --- | --- |")
    for (name, _), (_, *timed) in zip(args.commands, times, strict=True):
        figures = statistics.median(timed), min(timed), max(timed)
        print(f"| {name} | {' | '.join(f'{each:.2f} s' for each in figures)} |")


if __name__ == "__main__":
    main()
