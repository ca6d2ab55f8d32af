"""Finding a model's files, in a local folder, on the Hugging Face hub or at a URL."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar
from urllib.parse import urlsplit
from urllib.request import urlopen

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

from onesdaug.errors import InputError, OnesdaugError
from onesdaug.files import file_digest, key_of, staged

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class FoundModel(Generic[T]):
    """A model that has been found but not loaded."""

    digest: str
    load: Callable[[], T]


@dataclass(frozen=True)
class ModelSource:
    """Where one model's files are: a hub repository, a local path or a URL."""

    spec: str
    """A hub id, a local path, or the URL of one file."""
    role: str
    """What the model is for, such as "encoder". Also the name of the option that sets it."""

    @property
    def local(self) -> Path | None:
        """The source as a local path, or None if no such path exists."""
        path = Path(os.path.expanduser(self.spec))
        return path if path.exists() else None

    @property
    def is_url(self) -> bool:
        """Whether the source is an HTTP or HTTPS address."""
        return self.spec.startswith(("https://", "http://"))

    def weights(self, *names: str) -> Path:
        """Return the first of `names` in the source, or the source itself if that is a file."""
        if self.is_url:
            return self._download()
        if self.local is None and self.spec.endswith(
            (".pth", ".pt", ".onnx", ".tar", ".safetensors")
        ):
            raise self._neither()
        return self.local if self.local and self.local.is_file() else self.file(*names)

    def file(self, *names: str) -> Path:
        """Return the local path of the first of `names` that the source has, downloading it."""
        failure: Exception | None = None
        for name in names:
            try:
                return self._fetch(name)
            except HFValidationError as error:
                raise self._neither() from error
            except RemoteEntryNotFoundError:
                continue
            except Exception as error:  # The hub's client passes on its HTTP library's errors.
                # Offline, a missing file looks the same, and a later name may be in the cache.
                failure = failure or error
        if failure is None or self.local:
            raise InputError(
                f"The {self.role} {self.spec} has no {' or '.join(names)}. Give --{self.role} a "
                "model in the published layout, which docs/export.md describes."
            )
        cause = failure.__cause__ or failure  # The client's own message hides the server's.
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise OnesdaugError(
            f"Cannot download the {self.role} {self.spec}: {reason}\nCheck the name and the "
            f"network, or give a local copy with --{self.role} PATH. To try onesdaug with no "
            "download, use --recipe pocket."
        ) from failure

    def files(self, folder: str, *names: str) -> list[Path]:
        """Return a model's `config.json`, then the first of `names`, then any shards."""
        found = [self.file(f"{folder}config.json"), self.file(*(folder + name for name in names))]
        if found[1].suffix == ".json":
            shards = json.loads(found[1].read_bytes())["weight_map"].values()
            found += [self.file(folder + shard) for shard in sorted(set(shards))]
        return found

    def optional(self, *names: str) -> list[Path]:
        """Return those of the named files that can be fetched, skipping the rest."""
        found = []
        for name in names:
            try:
                found.append(self.file(name))
            except OnesdaugError:
                continue
        return found

    def part(self, files: Iterable[Path], load: Callable[[], T]) -> FoundModel[T]:
        """Return a `FoundModel` with the digest of `files`, whose load errors name this source."""

        def explained() -> T:
            try:
                return load()
            except (OnesdaugError, MemoryError):
                raise
            except Exception as error:  # Each loader has its own ways to reject a file.
                raise InputError(
                    f"Cannot load the {self.role} {self.spec}: {type(error).__name__}: {error}\n"
                    f"Check that its files are whole, or give another --{self.role}."
                ) from error

        return FoundModel(key_of([file_digest(file) for file in files]), explained)

    def _download(self) -> Path:
        """Download the file at a URL, unless it is cached. It is kept beside the hub's cache."""
        name = PurePosixPath(urlsplit(self.spec).path).name
        path = Path(constants.HF_HUB_CACHE).parent / "onesdaug" / key_of(self.spec) / name
        if path.is_file():
            return path
        try:
            if constants.HF_HUB_OFFLINE:
                raise OSError("HF_HUB_OFFLINE is set")
            with staged(path) as scratch, urlopen(self.spec, timeout=30) as reply:
                scratch.write_bytes(reply.read())  # Only a whole read detects truncation.
        except (OSError, ValueError, HTTPException) as error:
            raise OnesdaugError(
                f"Cannot download the {self.role} {self.spec}: {error}\nCheck the network, or give "
                f"a local copy with --{self.role} PATH."
            ) from error
        return path

    def _fetch(self, name: str) -> Path:
        if self.local is None:
            if self.spec.startswith((".", "/", "~")):
                raise HFValidationError(self.spec)
            return Path(hf_hub_download(self.spec, name))
        if not (self.local / name).is_file():
            raise FileNotFoundError(name)
        return self.local / name

    def _neither(self) -> InputError:
        return InputError(
            f"The {self.role} {self.spec} is neither an existing path nor a hub id such as "
            f"owner/name. Correct --{self.role}."
        )


def refuse_missing(missing: Iterable[str]) -> None:
    """Raise if any weights are missing. Loaders fill them with random ones and only warn."""
    if names := sorted(missing):
        raise ValueError(f"the checkpoint lacks {len(names)} weights, such as {names[0]}")
