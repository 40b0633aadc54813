"""A repository on the Hugging Face Hub.

huggingface_hub is slow to import, so each function imports it when it is needed.
"""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from foredraft._checkpoint.diagnosis import gguf_models
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.gguf_file import is_gguf_model, is_mtp_file, parts_of
from foredraft._checkpoint.suggestions import did_you_mean
from foredraft._checkpoint.weight_files import LocalFile, WeightFile
from foredraft._types.errors import ForedraftError

if TYPE_CHECKING:
    from huggingface_hub import HfFileMetadata

_log = logging.getLogger("foredraft")

_HUB_TIMEOUT_SECONDS = 10


class HubName(NamedTuple):
    """owner/name, with @revision and :tag after it in either order."""

    repository: str
    revision: str | None
    tag: str | None  # Picks a GGUF file.

    @classmethod
    def of(cls, name: str) -> "HubName":
        repository, *rest = re.split("([@:])", name)
        marked = dict(zip(rest[::2], rest[1::2], strict=True))
        if 2 * len(marked) < len(rest) or "" in marked.values():
            return cls(name, None, None)  # The name is malformed, so the lookup will refuse it.
        return cls(repository, marked.get("@"), marked.get(":"))


class _HubFailure(NamedTuple):
    """Why a request failed. The exception's traceback would keep a closed model in memory."""

    kind: type[Exception]
    status: int | None

    @classmethod
    def of(cls, error: Exception) -> "_HubFailure":
        return cls(type(error), getattr(getattr(error, "response", None), "status_code", None))


class Repository(CheckpointFiles):
    """Prefers what is cached, so that a downloaded model starts at once and works offline."""

    _GGUF_SEPARATOR = ":"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._repository, self._revision, _ = HubName.of(name)
        self._failure: _HubFailure | None = None
        self._has_warned = False
        self._weight_files: list[HubFile] = []
        self._paths: dict[str, Path] = {}  # Of the files that have been found.

    def find(self, filename: str, *, download: bool = True) -> Path | None:
        import huggingface_hub as hub

        if filename in self._paths:
            return self._paths[filename]
        found = self._look_in_cache(filename)
        if found is None and download and self._metadata(filename):
            try:
                found = hub.hf_hub_download(self._repository, filename, revision=self._revision)
            except Exception as error:  # The hub's client lets its transport's own errors through.
                raise ForedraftError(
                    f"cannot download {filename} of {self.name}: {error}"
                ) from None
        if not isinstance(found, str):
            return None
        # Pinning the commit keeps later files consistent with this one.
        self._revision = _commit_of(Path(found), filename)
        return self._paths.setdefault(filename, Path(found))

    def has(self, filename: str) -> bool:
        return bool(self.find(filename, download=False) or self._metadata(filename))

    def filenames(self) -> list[str]:
        try:
            return self._served_files()
        except Exception:
            return []

    def read_text(self, filename: str) -> str | None:
        text = super().read_text(filename)
        if text is None and self._failure and not self._has_warned and self._may_exist(filename):
            _log.warning("Cannot ask the hub for %s of %s; going on without", filename, self.name)
            self._has_warned = True
        return text

    def weight_file(self, filename: str) -> WeightFile:
        if path := self.find(filename, download=False):
            commit, size = _commit_of(path, filename), LocalFile.at(path).size
        elif (served := self._metadata(filename)) and served.commit_hash and served.size:
            commit, size = served.commit_hash, served.size
        else:  # The download either raises the right error, or shows what the hub did not say.
            self.require(filename)
            return self.weight_file(filename)
        self._weight_files.append(HubFile(self._repository, commit, filename, size, self))
        return self._weight_files[-1]

    def gguf_parts(self, tag: str) -> list[WeightFile]:
        """Returns every part of the file that the tag picks."""
        is_wanted = is_mtp_file if re.search("(^|/)mtp-", tag) else is_gguf_model
        if not (filename := _match_tag(tag, self._cached_files(), is_wanted)):
            try:
                served = self._served_files()
            except Exception as error:
                self._failure = _HubFailure.of(error)
                raise self._absent("the file") from None
            if not (filename := _match_tag(tag, served, is_wanted)):
                raise ForedraftError(
                    f"{self._repository} has no GGUF file for {tag!r}; "
                    f"it has {', '.join(gguf_models(served)) or 'none'}"
                )
        return [self.weight_file(each) for each in parts_of(filename)]

    def mtp_file(self) -> str | None:
        """Returns the name of a GGUF file that holds a head alone. One that is cached wins."""
        for list_files in (self._cached_files, self.filenames):
            if heads := sorted(filter(is_mtp_file, list_files())):
                return _match_tag("Q8_0", heads, is_mtp_file) or heads[0]
        return None

    def download_weights(self) -> None:
        """Downloads every weight file that was opened.

        A file that holds no tensor in use is included, since the model would not open without it.
        """
        for file in self._weight_files:
            if _commit_of(self.require(file.filename), file.filename) != file.commit:
                raise ForedraftError(f"{self.name} changed on the hub while it loaded; try again")

    def _may_exist(self, filename: str) -> bool:
        """Returns False if the cache has noted that the repository lacks the file."""
        return self._look_in_cache(filename) is None

    def _look_in_cache(self, filename: str) -> object:
        """Returns the file's path, None if nothing is known, or a marker if it is noted absent."""
        import huggingface_hub as hub

        try:
            return hub.try_to_load_from_cache(self._repository, filename, revision=self._revision)
        except (ValueError, OSError):
            raise self._unknown() from None

    def _cached_files(self) -> list[str]:
        """The hub's own scan would look at every file of every cached repository."""
        from huggingface_hub.constants import HF_HUB_CACHE

        folder = Path(HF_HUB_CACHE, "--".join(["models", *self._repository.split("/")]))
        revision = self._revision or "main"
        with suppress(OSError, ValueError):  # Otherwise it is a commit, or is not cached.
            revision = (folder / "refs" / revision).read_text().strip()
        snapshot = folder / "snapshots" / revision
        with suppress(OSError, ValueError):
            files = [path for path in snapshot.rglob("*") if path.is_file()]
            return [path.relative_to(snapshot).as_posix() for path in files]
        return []

    def _served_files(self) -> list[str]:
        import huggingface_hub as hub

        listing = hub.model_info(
            self._repository, revision=self._revision, timeout=_HUB_TIMEOUT_SECONDS
        )
        return [file.rfilename for file in listing.siblings or []]

    def _metadata(self, filename: str) -> "HfFileMetadata | None":
        """Asks the hub once about the file. Returns None if the file cannot be had.

        A failing download would retry for half a minute, and its error would hide the cause.
        """
        import huggingface_hub as hub
        from huggingface_hub import errors

        if self._failure or not self._may_exist(filename):
            return None
        try:
            url = hub.hf_hub_url(self._repository, filename, revision=self._revision)
            return hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS)
        except errors.RemoteEntryNotFoundError:
            # A failed download notes the absence in the cache, so the next start need not ask.
            with suppress(Exception):
                hub.hf_hub_download(self._repository, filename, revision=self._revision)
        except Exception as error:
            # A mirror's 404 does not say whether the file or the repository is missing. If another
            # file has been found, it must be the file. Mirrors on object stores answer 403 instead.
            failure = _HubFailure.of(error)
            is_absent = failure.status in (403, 404) and failure.kind is not errors.GatedRepoError
            if not (self._paths and is_absent):
                self._failure = failure  # It is reported only if the file proves to be required.
        return None

    def _absent(self, filename: str) -> ForedraftError:
        from huggingface_hub import errors

        # After a mirror's 404, only a list of files shows that the repository exists.
        if self._failure is None or (self._failure.status == 404 and self.filenames()):
            return super()._absent(filename)
        kind, status = self._failure
        if issubclass(kind, errors.GatedRepoError):
            return ForedraftError(
                f"{self.name} is gated: accept its terms at "
                f"https://huggingface.co/{self._repository}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if issubclass(kind, errors.RevisionNotFoundError):
            return ForedraftError(f"{self._repository} has no revision {self._revision!r}")
        if status in (401, 403, 404) or issubclass(kind, errors.HFValidationError):
            return self._unknown()
        return ForedraftError(
            f"{filename} of {self.name} is not downloaded, and the Hugging Face Hub cannot be "
            "reached; check the network and HF_HUB_OFFLINE, or give a local folder"
            + did_you_mean(self.name)
        )

    def _unknown(self) -> ForedraftError:
        return ForedraftError(
            f"{self.name!r} is neither a folder, a file nor a model that the Hugging Face Hub will "
            "serve; check the spelling, or set HF_TOKEN if it is private" + did_you_mean(self.name)
        )


@dataclass(frozen=True)
class HubFile:
    """A WeightFile that compares equal before and after its download."""

    repository: str
    commit: str
    filename: str
    size: int
    source: Repository = field(compare=False)

    @property
    def name(self) -> str:
        path = self.source.find(self.filename, download=False)
        return str(path or f"{self.filename} of {self.repository} on the hub")

    def peek(self, offset: int, count: int) -> bytes:
        if not self.source.find(self.filename, download=False):
            with suppress(Exception):  # The download retries, and explains its own failure.
                return self._request_range(offset, offset + count)
        return LocalFile.at(self.source.require(self.filename)).peek(offset, count)

    def fetch(self) -> Path:
        self.source.download_weights()
        return self.source.require(self.filename)

    def _request_range(self, start: int, end: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.repository, self.filename, revision=self.commit)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with hub.get_session().stream(
            "GET", url, headers=build_hf_headers() | headers, timeout=_HUB_TIMEOUT_SECONDS
        ) as response:
            response.raise_for_status()
            # A mirror may ignore the range, and send the file from its start.
            first, data = start if response.status_code == 206 else 0, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) >= end:
                    return bytes(data[start - first : end - first])
        raise EOFError


def _commit_of(cached: Path, filename: str) -> str:
    return cached.parents[filename.count("/")].name


def _match_tag(
    tag: str, filenames: Iterable[str], is_wanted: Callable[[str], bool] = is_gguf_model
) -> str | None:
    """Returns the GGUF file with the shortest name that ends in the tag, such as Q4_K_M."""
    ending = rf"(^|[-._/]){re.escape(tag)}((-\d{{5}}-of-\d{{5}})?\.gguf)?$"
    matches = [
        each for each in filenames if re.search(ending, each, re.IGNORECASE) and is_wanted(each)
    ]
    return min(matches, key=lambda each: (len(each), each), default=None)
