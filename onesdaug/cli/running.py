"""What the commands that run a bundle do before and after their work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from onesdaug.cli.display import show_warning
from onesdaug.cli.options import Target
from onesdaug.errors import InputError
from onesdaug.progress import Progress

if TYPE_CHECKING:
    from onesdaug.bundle import Bundle
    from onesdaug.runtime.chain import Chain
    from onesdaug.runtime.cluster import Workers
    from onesdaug.runtime.enrolment import Enrolment

SKIP_HINT = "--skip-unreadable goes on past such files."


def show_caveat(bundle: Bundle) -> None:
    from onesdaug.runtime.caveats import caveat

    if warning := caveat(bundle.manifest):
        show_warning(warning)


def _warn_if_random(bundle: Bundle, progress: Progress) -> None:
    """Before a long run, as `show_caveat` does after it."""
    from onesdaug.runtime.caveats import caveat

    if bundle.manifest.weights == "random":
        progress.warn(str(caveat(bundle.manifest)))


def open_chain(
    bundle: Bundle, target: Target | None, batch: int | None, compile: bool, progress: Progress
) -> Chain:
    from onesdaug.runtime.chain import Chain

    _warn_if_random(bundle, progress)
    return Chain(bundle, target, batch, progress, compile=compile)


def open_classes(file: Path, bundle: Path) -> tuple[Bundle, Enrolment]:
    """An adapted bundle carries its classes, so it can stand in the place of an enrolment."""
    from onesdaug.bundle import MANIFEST, Bundle
    from onesdaug.runtime.enrolment import Enrolment

    if not (file / MANIFEST).is_file():
        enrolment = Enrolment.load(file)
        return Bundle.open(bundle), enrolment
    opened = Bundle.open(file)
    if not opened.fixed_classes(opened.settings()):
        raise InputError(
            f"{file} is a bundle with no classes of its own. Give it as --bundle, with a file "
            "that `onesdaug enroll` wrote."
        )
    return opened, Enrolment.empty(opened, opened.settings())


def open_workers(
    bundle: Bundle,
    target: Target | None,
    batch: int | None,
    compile: bool,
    ray: str | None,
    workers: int | None,
    progress: Progress,
) -> AbstractContextManager[Workers]:
    """This process, unless --ray or --workers was given."""
    from onesdaug.runtime.cluster import Opening, open_cluster

    if ray is None and workers is None:
        return open_chain(bundle, target, batch, compile, progress)
    _warn_if_random(bundle, progress)
    return open_cluster(Opening(bundle, target, batch, compile), ray or "local", workers, progress)


class Skipped:
    """The files that a run went on without."""

    def __init__(self) -> None:
        self.files: list[dict[str, str]] = []

    def add(self, path: Path, reason: str) -> None:
        self.files.append({"image": str(path), "reason": reason})

    def show(self) -> None:
        if self.files:
            count = f"{len(self.files)} file{'s' * (len(self.files) > 1)}"
            show_warning("\n".join([f"Skipped {count}:", *(f["reason"] for f in self.files)]))


def images_under(paths: Sequence[Path], without: Path | None = None) -> Iterable[Path]:
    """They are listed as they are needed. A path that has none is refused at once."""
    from onesdaug.runtime.folders import walk

    class Listing:
        def __iter__(self) -> Iterator[Path]:
            return (image for path in paths for image in walk(path, without))

    for path in paths:
        if next(walk(path, without), None) is None:
            raise InputError(f"There are no images in {path}. Give another folder.")
    return Listing()
