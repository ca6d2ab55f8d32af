"""Reading the images that `enroll` is given, all before any model loads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.fewshot.enrolment import Enrolment
from onesdaug.fewshot.enrolment_file import EnrolledExample
from onesdaug.inputs.datasets import Dataset
from onesdaug.inputs.decoding import load_image, readable
from onesdaug.inputs.reading import read_beforehand
from onesdaug.inputs.skipping import SKIP_HINT, SkippedFiles
from onesdaug.progress import Progress
from onesdaug.runtime.chain import PreparedImage, prepare


@contextmanager
def read_examples(
    data: Dataset,
    bundle: Bundle,
    enrolment: Enrolment,
    skipped: SkippedFiles | None,
    progress: Progress,
) -> Iterator[Iterator[tuple[EnrolledExample, Image.Image | PreparedImage]]]:
    """Yield an iterator of the examples with their images.

    Unless bad files are to be `skipped`, every image is read before the block is entered.
    """

    def read(example: tuple[str, Path]) -> tuple[EnrolledExample, PreparedImage]:
        label, path = example
        image = load_image(path, enrolment.header.bit_depth)
        return EnrolledExample.of(label, path.name, image), prepare(
            bundle, image, enrolment.header.settings
        )

    labelled = [(label, path) for label, paths in data.classes.items() for path in paths]
    if skipped:
        depth = enrolment.header.bit_depth
        found = (
            (label, *one) for label, p in labelled for one in readable([p], depth, skipped.add)
        )
        yield ((EnrolledExample.of(label, path.name, image), image) for label, path, image in found)
    else:
        with read_beforehand(labelled, read, progress, SKIP_HINT) as (_, examples):
            yield examples


@contextmanager
def read_unlabelled(
    paths: Sequence[Path],
    bundle: Bundle,
    enrolment: Enrolment,
    skipped: SkippedFiles | None,
    progress: Progress,
) -> Iterator[Iterator[Image.Image | PreparedImage]]:
    """Yield an iterator of the unlabelled images, read as `read_examples` reads examples."""
    depth, plain = enrolment.header.bit_depth, enrolment.header.settings.replace(views=0)

    def read(path: Path) -> PreparedImage:
        return prepare(bundle, load_image(path, depth), plain)

    if skipped:
        yield (image for _, image in readable(paths, depth, skipped.add))
    else:
        with read_beforehand(paths, read, progress, SKIP_HINT) as (_, images):
            yield images
