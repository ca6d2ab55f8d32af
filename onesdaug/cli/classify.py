"""`onesdaug classify`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display
from onesdaug.cli.running import (
    SKIP_HINT,
    Skipped,
    images_under,
    open_chain,
    open_classes,
    show_caveat,
)
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.cli.streams import STREAMS, Format
from onesdaug.errors import InputError

if TYPE_CHECKING:
    from PIL import Image


@settings_options(default="the file's")
def classify(
    file: Annotated[Path, Argument(help="What `enroll` wrote, or the bundle from `adapt`.")],
    paths: Annotated[list[Path], Argument(help="Images, and folders to search for them.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    format: Annotated[Format | None, Option(help="Default: table.")] = None,
    threshold: options.Threshold = None,
    skip_unreadable: options.SkipUnreadable = False,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    *,
    changes: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Classify images among enrolled classes, printing each answer as it is ready."""
    from onesdaug.runtime.chain import Prepared, prepare
    from onesdaug.runtime.decoding import load_image, readable
    from onesdaug.runtime.predictor import Predictor, describe
    from onesdaug.runtime.reading import read_beforehand

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both choose the output. Give one.")
    opened, enrolment = open_classes(file, bundle)
    skipped = Skipped()

    def read(path: Path) -> tuple[Path, Prepared]:
        return path, prepare(opened, load_image(path), settings)

    with progress_display() as progress, ExitStack() as stack:
        settings = enrolment.settings_for(opened, file, changes, progress)
        predictor = Predictor.of(opened, settings, enrolment)
        predictor.check_threshold(threshold)
        found = images_under(paths)
        total: int | None = None
        named: Iterator[tuple[Path, Image.Image | Prepared]]
        if skip_unreadable:
            named = readable(found, skipped.add)
        else:
            total, named = stack.enter_context(read_beforehand(found, read, progress, SKIP_HINT))
        names: deque[Path] = deque()

        def images() -> Iterator[Image.Image | Prepared]:
            for path, image in named:
                names.append(path)
                yield image

        with open_chain(opened, backend, batch_size, compile, progress) as chain:
            enrolment.note_precision(chain, file, progress)
            about = describe(chain, settings)
            stream = STREAMS["json" if as_json else format or "table"](about, predictor.classes)
            for done, prediction in enumerate(predictor.predict(chain, images()), 1):
                progress.update("classifying", done, total)
                stream.write(prediction.document(str(names.popleft()), threshold))
    skipped.show()
    if not stream.count:
        raise InputError("None of the images can be read. Give others.")
    stream.finish(skipped.files)
    show_caveat(opened)
