"""CURVE keys, with which an engine and a worker prove who they are and encrypt what they say."""

import json
import os
import struct
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq
from zmq.utils import z85

from foredraft._types.errors import ForedraftError
from foredraft._types.validation import user_path

Role = Literal["worker", "engine"]
_Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]


class Keys(msgspec.Struct, frozen=True):
    """A key file, as JSON. The keys are in Z85."""

    format: Literal[1]
    role: Role
    secret: _Key
    peer: _Key  # The other role's public key.


def write_keys(folder: Path) -> tuple[Path, Path]:
    """Makes a worker's and an engine's key file, which only their owner can read."""
    (worker_public, worker_secret), (engine_public, engine_secret) = (
        zmq.curve_keypair() for _ in range(2)
    )
    files = {
        folder / "worker.key": Keys(1, "worker", worker_secret.decode(), engine_public.decode()),
        folder / "engine.key": Keys(1, "engine", engine_secret.decode(), worker_public.decode()),
    }
    try:
        if existing := [path for path in files if os.path.lexists(path)]:
            raise ForedraftError(f"{existing[0]} exists already; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, keys in files.items():
            with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(msgspec.json.encode(keys) + b"\n")
    except OSError as error:
        raise ForedraftError(f"cannot write keys to {folder}: {error.strerror}") from None
    worker_file, engine_file = files
    return worker_file, engine_file


def read_keys(path: str, role: Role) -> Keys:
    try:
        # From bytes, the json module tells UTF-8 from UTF-16 and skips a byte-order mark.
        keys = msgspec.convert(json.loads(user_path(path).read_bytes()), Keys)
        for key in (keys.secret, keys.peer):
            z85.decode(key)  # Five valid characters can still stand for more than 32 bits.
    except OSError as error:
        raise ForedraftError(f"cannot read the key file {path}: {error.strerror}") from None
    except (ValueError, struct.error, msgspec.ValidationError):
        raise ForedraftError(f"{path} is not a key file from `foredraft draft-keys`") from None
    if keys.role != role:
        raise ForedraftError(f"{path} is the {keys.role}'s key file; give {role}.key here")
    return keys
