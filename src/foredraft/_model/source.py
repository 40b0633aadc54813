"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from foredraft._errors import ForedraftError
from foredraft._options import user_path

_log = logging.getLogger("foredraft")

_HUB_TIMEOUT_SECONDS = 10


class Source(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str, *, download: bool = True) -> Path | None:
        """The file's place on disk, after any download; None if the checkpoint lacks it."""

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise self._absent(filename)

    def read_text(self, filename: str, *, download: bool = True) -> str | None:
        path = self.find(filename, download=download)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise ForedraftError(f"cannot read {path}: {error}") from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """The file's object, or an empty one if the checkpoint lacks the file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ForedraftError(f"{filename} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ForedraftError(f"{filename} of {self.name} does not hold a JSON object")
        return content

    def _absent(self, filename: str) -> ForedraftError:
        return ForedraftError(
            f"{self.name} has no {filename}; foredraft reads Hugging Face checkpoints with "
            "config.json, tokenizer.json and safetensors weights"
        )


def open_source(name: str) -> Source:
    path = user_path(name)
    # Unlike Path's methods, these say no to a name that cannot be a path at all.
    if name and os.path.isdir(path):  # noqa: PTH112
        return _Folder(name, path)
    if os.path.isfile(path):  # noqa: PTH113
        raise ForedraftError(f"{name} is a file; give a checkpoint's folder or a hub name")
    return _HubRepository(name)


class _Folder(Source):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder.absolute()

    def find(self, filename: str, *, download: bool = True) -> Path | None:
        path = self._folder / filename
        return path if path.is_file() else None


class _HubRepository(Source):
    """Prefers what is cached, so that a downloaded model starts at once and works offline."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._revision: str | None = None
        self._outage: Exception | None = None
        # Every file comes from the commit that the first came from.
        self._revision = self.require("config.json").parent.name

    def find(self, filename: str, *, download: bool = True) -> Path | None:
        import huggingface_hub as hub  # Slow to import, and folders do without it.

        try:
            cached = hub.try_to_load_from_cache(self.name, filename, revision=self._revision)
        except ValueError:
            raise self._unknown() from None
        if cached is not None or not download or not self._is_served(filename):
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self._revision))
        except Exception as error:  # The hub's client lets its transport's own errors through.
            raise ForedraftError(f"cannot download {filename} of {self.name}: {error}") from None

    def _is_served(self, filename: str) -> bool:
        """Asks once. A download would retry for half a minute, and then blur the cause."""
        import huggingface_hub as hub
        from huggingface_hub import errors

        if self._outage:
            return False
        try:
            url = hub.hf_hub_url(self.name, filename, revision=self._revision)
            hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS)
        except errors.RemoteEntryNotFoundError:
            # A failed download notes the absence in the cache, so the next start need not ask.
            with suppress(Exception):
                hub.hf_hub_download(self.name, filename, revision=self._revision)
            return False
        except Exception as error:
            # Not yet an error: the file may be one that the checkpoint can do without.
            self._outage = error
        return not self._outage

    def read_text(self, filename: str, *, download: bool = True) -> str | None:
        was_reachable = not self._outage
        text = super().read_text(filename, download=download)
        if was_reachable and self._outage:
            _log.warning("Cannot ask the hub for %s of %s; going on without", filename, self.name)
        return text

    def _absent(self, filename: str) -> ForedraftError:
        from huggingface_hub import errors

        if self._outage is None:
            return super()._absent(filename)
        if isinstance(self._outage, errors.GatedRepoError):
            return ForedraftError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        status = getattr(getattr(self._outage, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(self._outage, errors.HFValidationError):
            return self._unknown()
        return ForedraftError(
            f"{filename} of {self.name} is not downloaded, and the Hugging Face Hub cannot be "
            "reached; check the network and HF_HUB_OFFLINE, or give a local folder"
        )

    def _unknown(self) -> ForedraftError:
        return ForedraftError(
            f"{self.name!r} is neither a folder nor a model that the Hugging Face Hub will serve; "
            "check the spelling, or set HF_TOKEN if it is private"
        )
