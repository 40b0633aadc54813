"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from foredraft._errors import ForedraftError


class Source(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file's place on disk, after any download; None if the checkpoint lacks it."""

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise self._absent(filename)

    def read_text(self, filename: str) -> str | None:
        path = self.find(filename)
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
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _Folder(name, path)
    if path.is_file():
        raise ForedraftError(f"{name} is a file; give a checkpoint's folder or a hub name")
    return _HubRepository(name)


class _Folder(Source):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder.absolute()

    def find(self, filename: str) -> Path | None:
        path = self._folder / filename
        return path if path.is_file() else None


class _HubRepository(Source):
    """Prefers what is cached, so that a downloaded model starts at once and works offline."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._revision: str | None = None
        self._unreachable: Exception | None = None
        # Every file comes from the commit that the first came from.
        self._revision = self.require("config.json").parent.name

    def find(self, filename: str) -> Path | None:
        import huggingface_hub as hub  # Slow to import, and folders do without it.
        from huggingface_hub import errors

        try:
            cached = hub.try_to_load_from_cache(self.name, filename, revision=self._revision)
            if cached is not None or self._unreachable:
                return Path(cached) if isinstance(cached, str) else None
            return Path(hub.hf_hub_download(self.name, filename, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # Another tool may have cached the model without noting which files it lacks.
            self._unreachable = error.__cause__ or error  # type: ignore[assignment]
            return None
        except errors.GatedRepoError:
            raise ForedraftError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self._unknown() from None
        except Exception as error:  # The hub's client lets its transport's own errors through.
            raise ForedraftError(f"cannot download {filename} of {self.name}: {error}") from None

    def _absent(self, filename: str) -> ForedraftError:
        if self._unreachable is None:
            return super()._absent(filename)
        response = getattr(self._unreachable, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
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
