"""The program that each tensor-parallel rank runs: it loads a shard and serves the engine."""

import os
import sys
import threading
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
from torch import distributed

from foredraft._backends.torch import messages
from foredraft._backends.torch.model import TorchBackend, TorchModel
from foredraft._backends.torch.shard import Shard
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._system.process import exit_with_parent, from_argument, relay_warnings
from foredraft._types.errors import ForedraftError

_COLLECTIVE_TIMEOUT = timedelta(minutes=2)  # How long a rank waits for the other ranks.


def _load(config: messages.RankConfig) -> TorchModel:
    device, world_size = config.placement.devices[config.rank], len(config.placement.devices)
    # The ranks share a host, so they listen on the loopback interface alone.
    for library in ("GLOO", "NCCL"):
        os.environ[f"{library}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if device != "cpu":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "gloo" if device == "cpu" else "nccl",
        init_method=f"file://{config.rendezvous_file}",
        rank=config.rank,
        world_size=world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )
    checkpoint = read_checkpoint(open_source(config.model))
    backend = TorchBackend(config.placement, config.threads)
    shard = Shard(checkpoint.config, config.rank, world_size)
    return backend.load_shard(checkpoint, shard, config.cache_tokens)


def _serve(model: TorchModel, connection: Connection) -> None:
    messages.send(connection, model.kernels)  # This also says that it has loaded.
    while True:
        match messages.receive(connection, messages.Command | messages.LogitsCall):
            case messages.ForwardCommand(batch):
                logits = model.run(batch)
            case messages.MoveCommand(pages, moves, window_pages):
                model.move(pages, moves, window_pages)
            case messages.TopKCall(requests, count, noisy):
                results = logits.top_k([each.decode() for each in requests], count, noisy=noisy)
                messages.send(connection, results)
            case messages.ProbabilitiesCall(requests):
                rows = logits.probabilities([each.decode() for each in requests])
                messages.send(connection, [row.tobytes() for row in rows])
            case messages.LogprobsCall(picks, count):
                messages.send(connection, logits.logprobs(picks, count))


def _main(arguments: str, descriptor: str, folder: str, parent: str) -> None:
    """On failure, the last line on stderr is what the engine reports as the cause."""
    relay_warnings()
    exit_with_parent(int(parent), folder)
    try:
        config: messages.RankConfig = from_argument(arguments, messages.RankConfig)
        _serve(_load(config), Connection(int(descriptor)))
    except ForedraftError as error:
        print(error, file=sys.stderr, flush=True)
    except EOFError:
        # The engine has ended. exit_with_parent will remove the folder and end this process.
        threading.Event().wait()
    except Exception as error:
        print(type(error).__name__, str(error).partition("\n")[0], file=sys.stderr, flush=True)
    os._exit(1)  # A normal exit would wait for the other ranks to leave the process group.


if __name__ == "__main__":
    _main(*sys.argv[1:])
