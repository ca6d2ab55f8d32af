"""Classifying any number of image files among enrolled classes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.fewshot.predictor import describe
from onesdaug.inputs.decoding import load_image, readable
from onesdaug.inputs.folders import images_under
from onesdaug.inputs.options import DEFAULTS, ReadOptions
from onesdaug.inputs.reading import read_beforehand
from onesdaug.inputs.skipping import SKIP_HINT, SkippedFiles
from onesdaug.progress import SILENT, Progress
from onesdaug.runtime.chain import PreparedImage, prepare
from onesdaug.workflows.running import RunOptions, open_classifier


@dataclass(frozen=True)
class Classification:
    """A run of `classify_files` that is ready to give its answers."""

    bundle: Bundle
    about: dict[str, object]
    """What `predictor.describe` says of the run."""
    classes: list[str]
    examples: list[str]
    """Each example as CLASS/FILE."""
    answers: Iterator[dict[str, object]]
    """The JSON document of each image. It is computed as it is asked for."""
    skipped: SkippedFiles


@contextmanager
def classify_files(
    file: Path,
    paths: Sequence[Path],
    bundle_folder: Path,
    changes: Mapping[str, object],
    run: RunOptions,
    *,
    how: ReadOptions = DEFAULTS,
    threshold: float | None = None,
    top: int | None = None,
    skip_unreadable: bool = False,
    progress: Progress = SILENT,
) -> Iterator[Classification]:
    """Classify the images under `paths` with the enrolment, or the adapted bundle, in `file`."""
    opened = open_classifier(file, bundle_folder, changes, threshold, progress)
    bundle, enrolment, predictor = opened.bundle, opened.enrolment, opened.predictor
    settings, bit_depth = predictor.settings, how.bit_depth or enrolment.header.bit_depth
    skipped, waiting = SkippedFiles(), deque[Path]()
    found = images_under(paths, how, unreadable=skipped.add if skip_unreadable else None)
    named: Iterator[tuple[Path, Image.Image | PreparedImage]]
    total: int | None = None

    def read(path: Path) -> tuple[Path, PreparedImage]:
        return path, prepare(bundle, load_image(path, bit_depth), settings)

    def images() -> Iterator[Image.Image | PreparedImage]:
        for path, image in named:
            waiting.append(path)
            yield image

    def answers() -> Iterator[dict[str, object]]:
        done = 0
        for done, prediction in enumerate(predictor.predict(chain, images()), 1):
            progress.update("classifying", done, total)
            yield prediction.document(str(waiting.popleft()), opened.threshold, top)
        if not done:
            raise skipped.refuse_all(progress)

    with ExitStack() as stack:
        if skip_unreadable:
            named = readable(found, bit_depth, skipped.add)
        else:
            total, named = stack.enter_context(read_beforehand(found, read, progress, SKIP_HINT))
        chain = stack.enter_context(run.open_chain(bundle, progress))
        enrolment.note_precision(chain, file, progress)
        about = describe(chain, settings, predictor.fit)
        examples = [f"{entry.label}/{entry.name}" for entry in enrolment.header.examples]
        yield Classification(bundle, about, predictor.classes, examples, answers(), skipped)
