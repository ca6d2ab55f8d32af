"""Opening a bundle on a device or a cluster, as the workflows that run one do."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import MANIFEST, Target
from onesdaug.errors import InputError
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.predictor import Predictor
from onesdaug.progress import Progress
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.cluster import ChainOptions, Workers, open_cluster


@dataclass(frozen=True)
class RunOptions:
    """Where and how a bundle is to run. The defaults are its own target, in this process."""

    backend: Target | None = None
    batch_size: int | None = None
    compile: bool = False
    ray: str | None = None
    workers: int | None = None

    def open_chain(self, bundle: Bundle, progress: Progress) -> Chain:
        """Open the bundle in this process."""
        return Chain(bundle, self.backend, self.batch_size, progress, compile=self.compile)

    def open_workers(self, bundle: Bundle, progress: Progress) -> AbstractContextManager[Workers]:
        """Open the bundle on Ray if `ray` or `workers` is given, and otherwise in this process."""
        if self.ray is None and self.workers is None:
            return self.open_chain(bundle, progress)
        options = ChainOptions(bundle, self.backend, self.batch_size, self.compile)
        return open_cluster(options, self.ray or "local", self.workers, progress)


def open_classes(file: Path, bundle: Path) -> tuple[Bundle, Enrolment]:
    """Open an enrolment with its bundle. `file` may instead be an adapted bundle, which is both."""
    if not (file / MANIFEST).is_file():
        enrolment = Enrolment.load(file)
        return Bundle.open(bundle), enrolment
    opened = Bundle.open(file)
    settings = opened.settings()
    if not head_of(opened, settings).own_classes:
        raise InputError(
            f"{file} is a bundle with no classes of its own. Give it as --bundle, with a file "
            "that `onesdaug enroll` wrote."
        )
    return opened, Enrolment.empty(opened, settings)


@dataclass(frozen=True)
class OpenedClassifier:
    """An enrolment with its bundle and its fitted head."""

    bundle: Bundle
    enrolment: Enrolment
    predictor: Predictor
    threshold: float | None
    """The distance past which the answer is `unknown`, if one was given or is stored."""


def open_classifier(
    file: Path,
    bundle_folder: Path,
    changes: Mapping[str, object],
    threshold: float | None,
    progress: Progress,
) -> OpenedClassifier:
    """Open as `open_classes` does, and fit the head. The arguments override the file."""
    bundle, enrolment = open_classes(file, bundle_folder)
    settings = enrolment.settings_for(bundle, file, changes, progress)
    predictor = Predictor.of(head_of(bundle, settings), settings, enrolment)
    threshold = enrolment.header.threshold if threshold is None else threshold
    predictor.check_threshold(threshold)
    return OpenedClassifier(bundle, enrolment, predictor, threshold)
