"""Finding a model's files, in a local folder, on the Hugging Face hub or at a URL."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import urlopen

from huggingface_hub import constants, file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from onesdaug.errors import InputError, OnesdaugError, is_disk_full
from onesdaug.files import file_digest, key_of, staged

# Each list is in the order in which its library looks.
DIFFUSERS_FILES = [
    f"diffusion_pytorch_model.{ending}"
    for ending in ("safetensors.index.json", "safetensors", "bin")
]
TRANSFORMERS_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def half_names(names: Sequence[str]) -> list[str]:
    """Return the names that the libraries give to the `fp16` variants of these files."""
    return [".fp16.".join(name.rsplit(".", 1)) for name in names]


ONNX_FILES = ["model.onnx", "onnx/model.onnx"]
ENCODER_FILES = [*TRANSFORMERS_FILES, *ONNX_FILES, *half_names(TRANSFORMERS_FILES)]
"""The names that the weights of an encoder in a folder or a repository may have."""


class Pin(NamedTuple):
    """One version of a published model, and what its download takes."""

    version: str
    """The commit of a hub repository, or the SHA-256 of the file at a URL."""
    megabytes: int
    largest_file: str = ""
    """The file whose presence in the hub's cache shows that the model has been downloaded."""


PINS = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": Pin(
        "451f4fe16113bff5a5d2269ed5ad43b0592e9a14",
        2134,
        "unet/diffusion_pytorch_model.fp16.safetensors",
    ),
    "h94/IP-Adapter": Pin(
        "018e402774aeeddd60609b4ecdb7e298259dc729", 2573, "models/image_encoder/model.safetensors"
    ),
    "Comfy-Org/Real-ESRGAN_repackaged": Pin(
        "ea19b4cd14f85a5b914eee8aa7ff77bc371039a0", 67, "RealESRGAN_x4plus.safetensors"
    ),
    "timm/vit_small_patch16_224.augreg_in1k": Pin(
        "9f817e4a98515abc212f00cd836b960c556029d8", 88, "model.safetensors"
    ),
    "google/siglip-base-patch16-224": Pin(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", 815, "model.safetensors"
    ),
    "facebook/dinov2-small": Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", 88, "model.safetensors"
    ),
    "facebook/dinov2-base": Pin(
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 346, "model.safetensors"
    ),
    "timm/mobilenetv3_small_100.lamb_in1k": Pin(
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae", 10, "model.safetensors"
    ),
    "madebyollin/taesd": Pin(
        "614f76814bbe30edbe2e627ace1c2234c81a2c0e", 10, "diffusion_pytorch_model.safetensors"
    ),
    "latent-consistency/lcm-lora-sdv1-5": Pin(
        "cf2fced511dbe7e26c8d1d397e728fbab875db4b", 135, "pytorch_lora_weights.safetensors"
    ),
    "https://github.com/xinntao/Real-ESRGAN/releases/download/v0.2.5.0/realesr-general-x4v3.pth": (
        Pin("8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292", 5)
    ),
}

log = logging.getLogger(__name__)
T = TypeVar("T", covariant=True)
_FILE_ENDINGS = (".pth", ".pt", ".onnx", ".tar", ".safetensors", ".ckpt", ".bin")
_LONGEST_HEADER = 100 * 2**20


@dataclass(frozen=True)
class FoundModel(Generic[T]):
    """A model that has been found but not loaded."""

    digest: str
    load: Callable[[], T]

    def read_with(self, *details: object) -> FoundModel[T]:
        """Return the model with a digest that also covers details of how its files are read."""
        return FoundModel(key_of(self.digest, *details), self.load)


@dataclass(frozen=True)
class ModelSource:
    """Where one model's files are: a hub repository, a local path or a URL."""

    spec: str
    """A hub id, a local path, or the URL of one file."""
    role: str
    """What the model is for, such as "encoder". Also the name of the option that sets it."""
    _warned: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    _outage: list[Exception] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def local(self) -> Path | None:
        """The source as a local path, or None if no such path exists."""
        path = Path(os.path.expanduser(self.spec))
        return path if path.exists() else None

    @property
    def is_url(self) -> bool:
        """Whether the source is an HTTP or HTTPS address."""
        return self.spec.startswith(("https://", "http://"))

    @property
    def is_pinned(self) -> bool:
        """Whether the source is a published model whose version and files are known."""
        return not self.local and self.spec in PINS

    @property
    def is_one_file(self) -> bool:
        """Whether the source is a single file, and not a folder or a repository."""
        if self.local:
            return self.local.is_file()
        return self.is_url or self.spec.endswith(_FILE_ENDINGS)

    def weights(self, *names: str) -> Path:
        """Return the first of `names` in the source, or the source itself if that is a file."""
        if self.is_url:
            return self._download()
        if self.local is None and self.spec.endswith(_FILE_ENDINGS):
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
            except RepositoryNotFoundError as error:
                raise self._not_downloaded(error) from error
            except Exception as error:  # The hub's client passes on its HTTP library's errors.
                # Offline, a missing file looks the same, and a later name may be in the cache.
                failure = failure or error
        if failure is None or self.local:
            raise InputError(
                f"The {self.role} {self.spec} has no {' or '.join(names)}. Give --{self.role} a "
                "model in the published layout, which docs/export.md describes."
            )
        raise self._not_downloaded(failure) from failure

    def files(self, folder: str, *names: str) -> list[Path]:
        """Return a model's `config.json`, then the first of `names`, then any shards."""
        found = [self.file(f"{folder}config.json"), self.file(*(folder + name for name in names))]
        if found[1].suffix == ".json":
            with self.explaining():
                shards = self.read_json(found[1])["weight_map"].values()
            found += [self.file(folder + shard) for shard in sorted(set(shards))]
        return found

    def first(self, *names: str) -> Path | None:
        """Return the first of `names` that the source has, or None. Offline, the cache decides."""
        for name in () if self.is_one_file else names:
            try:
                return self._fetch(name)
            except HFValidationError as error:
                raise self._neither() from error
            except Exception as error:
                if not self._shows_absence(error, name):
                    raise self._not_downloaded(error) from error
        return None

    def optional(self, *names: str) -> list[Path]:
        """Return those of the named files that the source has, skipping the rest."""
        return [file for name in names if (file := self.first(name))]

    def has(self, *names: str) -> bool:
        """Return whether the source has any of the named files, without downloading one."""
        if self.local:
            return any((self.local / name).is_file() for name in names)
        if any(isinstance(self._in_cache(name), str) for name in names):
            return True
        for name in names:
            try:
                if file_exists(self.spec, name, revision=self._revision):
                    return True
            except Exception as error:
                if not self._shows_absence(error, name):
                    raise self._not_downloaded(error) from error
        return False

    def megabytes_to_download(self) -> int:
        """Return the size of a built-in recipe's model that is not here yet, and otherwise 0."""
        if self.local or not (pin := PINS.get(self.spec)):
            return 0
        if self.is_url:
            return 0 if self._cached.is_file() else pin.megabytes
        return 0 if isinstance(self._in_cache(pin.largest_file), str) else pin.megabytes

    def read_json(self, file: Path) -> dict[str, Any]:
        """Read one of the source's configuration files."""
        with self.explaining():
            return dict(json.loads(file.read_bytes()))

    def remote_header(self) -> dict[str, Any] | None:
        """Return the header of a safetensors file that is still to be downloaded from a URL."""
        if not self.is_url or self._cached.suffix != ".safetensors" or self._cached.is_file():
            return None
        with self._opened() as reply:
            length = int.from_bytes(reply.read(8), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("the address leads to something else than a safetensors file")
            return dict(json.loads(reply.read(length)))

    def name_of(self, file: Path) -> str:
        """Return a file's name for a message, with its folder if that is inside the source."""
        if self.local and self.local in file.parents:
            return file.relative_to(self.local).as_posix()
        snapshot = next((up for up in file.parents if up.parent.name == "snapshots"), file.parent)
        return file.relative_to(snapshot).as_posix()

    def warn(self, message: str) -> None:
        """Show a warning once, however many times the model is loaded."""
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn any failure to read the source's files into an `InputError` that names it."""
        try:
            yield
        except (OnesdaugError, MemoryError):
            raise
        except Exception as error:  # Each loader has its own ways to reject a file.
            if is_disk_full(error):
                raise
            raise InputError(
                f"Cannot load the {self.role} {self.spec}: {type(error).__name__}: {error}\n"
                f"Check that its files are whole, or give another --{self.role}."
            ) from error

    def part(self, files: Iterable[Path], load: Callable[[], T]) -> FoundModel[T]:
        """Return a `FoundModel` with the digest of `files`, whose load errors name this source."""
        return FoundModel(key_of([file_digest(file) for file in files]), self.explaining()(load))

    @property
    def _cached(self) -> Path:
        """Where the file at a URL is kept, which is beside the hub's cache."""
        name = PurePosixPath(urlsplit(self.spec).path).name
        return Path(constants.HF_HUB_CACHE).parent / "onesdaug" / key_of(self.spec) / name

    def _download(self) -> Path:
        """Download the file at a URL, unless it is cached."""
        if not self._cached.is_file():
            with self._opened() as reply, staged(self._cached) as scratch:
                with scratch.open("wb") as file:
                    shutil.copyfileobj(reply, file)
                if reply.length:
                    raise OSError(f"the connection closed with {reply.length:,} bytes to come")
        if (pin := PINS.get(self.spec)) and file_digest(self._cached) != pin.version:
            self._cached.unlink()
            raise OnesdaugError(
                f"The {self.role} {self.spec} does not have its published checksum, so the "
                f"download was deleted. Try again, or give a local copy with --{self.role} PATH."
            )
        return self._cached

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        # The address of a file's page on the hub differs from the file's own in this one word.
        on_hub = self.spec.startswith(f"{constants.ENDPOINT}/")
        address = self.spec.replace("/blob/", "/resolve/", 1) if on_hub else self.spec
        try:
            if constants.HF_HUB_OFFLINE:
                raise OSError("HF_HUB_OFFLINE is set")
            with urlopen(address, timeout=30) as reply:
                yield reply
        except (OSError, ValueError, HTTPException) as error:
            locked = getattr(error, "code", None) in (401, 403)
            remedy = "Accept its terms, log in, and" if locked else "Check the network, or"
            raise OnesdaugError(
                f"Cannot download the {self.role} {self.spec}: {error}\n{remedy} give a local "
                f"copy with --{self.role} PATH."
            ) from error

    def _not_downloaded(self, failure: Exception) -> OnesdaugError:
        cause = failure.__cause__ or failure  # The client's own message hides the server's.
        reason = f"{type(cause).__name__}: {cause}".splitlines()[0]
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        # A token that may not read gated models is refused with an error of no class of its own.
        if isinstance(failure, GatedRepoError) or "gated repo" in str(cause):
            reason, remedy = (
                "it is gated.",
                f"Accept the terms on its page of the hub, and {log_in}",
            )
        elif isinstance(failure, RepositoryNotFoundError):
            reason = "the hub has no such model, or it is private."
            remedy = f"Check the name. For a private model, {log_in}"
        elif constants.HF_HUB_OFFLINE:
            reason = "it has not been downloaded whole, and HF_HUB_OFFLINE is set."
            remedy = "Unset that variable for one export"
        else:
            remedy = (
                "Check the name and the network, or set HF_HUB_OFFLINE=1 to use only what has "
                "been downloaded"
            )
        return OnesdaugError(
            f"Cannot download the {self.role} {self.spec}: {reason}\n{remedy}. Or give a local "
            f"copy with --{self.role} PATH. To try onesdaug with no download, use --recipe pocket."
        )

    def _fetch(self, name: str) -> Path:
        if self.local is None:
            if self.spec.startswith((".", "/", "~")):
                raise HFValidationError(self.spec)
            return self._from_hub(name)
        if not (self.local / name).is_file():
            raise FileNotFoundError(name)
        return self.local / name

    @property
    def _revision(self) -> str | None:
        return PINS[self.spec].version if self.spec in PINS else None

    def _in_cache(self, name: str) -> object:
        """Return the cached file's path, a marker if the hub is known to lack it, or else None."""
        return try_to_load_from_cache(self.spec, name, revision=self._revision)

    def _from_hub(self, name: str) -> Path:
        if self._outage:
            # The client retries for long, so the hub is not asked again for each optional file.
            if isinstance(cached := self._in_cache(name), str):
                return Path(cached)
            raise self._outage[0]
        try:
            return Path(hf_hub_download(self.spec, name, revision=self._revision))
        except Exception as error:
            if not self._shows_absence(error, name):
                self._outage.append(error)
            raise

    def _shows_absence(self, error: Exception, name: str) -> bool:
        """Return whether a failure to get a file means that the source has none.

        An outage does not, unless the cache remembers the hub's answer. Mirrors of the hub answer
        403 for a file that they lack.
        """
        if self.local:
            return isinstance(error, FileNotFoundError)
        if isinstance(error, RepositoryNotFoundError | HFValidationError):
            return False
        if constants.HF_HUB_OFFLINE:
            return True
        reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(reply, "status_code", None) in (403, 404):
            return "gated repo" not in str(error.__cause__ or error)
        return self._in_cache(name) is not None

    def _neither(self) -> InputError:
        return InputError(
            f"The {self.role} {self.spec} is neither an existing path nor a hub id such as "
            f"owner/name. Correct --{self.role}."
        )
