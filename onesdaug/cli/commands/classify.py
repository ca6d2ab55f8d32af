"""`onesdaug classify`."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import groups, options
from onesdaug.cli.display import show_caveat, show_warning
from onesdaug.cli.printers import PRINTERS, Format
from onesdaug.errors import InputError

log = logging.getLogger(__name__)


@groups.settings_options(default="the file's")
@groups.read_options(*groups.IMAGES, "skip_unreadable")
@groups.device_options(*groups.LOCAL)
def classify(
    file: Annotated[Path, Argument(help="What `enroll` wrote, or the bundle from `adapt`.")],
    paths: Annotated[list[Path], Argument(help="Images, videos, and folders to search for them.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    format: Annotated[Format | None, Option(help="Default: table.")] = None,
    threshold: options.Threshold = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Give only the K best scores, the best first.")
    ] = None,
    sort_into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also copy each image into a folder for its answer, in DIR."),
    ] = None,
    *,
    run: groups.DeviceOptions,
    changes: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Classify images among enrolled classes, printing each answer as it is ready."""
    from onesdaug.classifier import open_classifier
    from onesdaug.classifier.sorting import sorting_into
    from onesdaug.inputs.folders import images_under, is_video
    from onesdaug.inputs.skipping import SkippedFiles

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both choose the output. Give one.")
    if sort_into and any(is_video(path) or path.resolve() == sort_into.resolve() for path in paths):
        raise InputError("--sort-into takes images and no video, and needs a folder of its own.")
    reader = replace(reader, videos=not sort_into)
    skipped = reader.skipped or SkippedFiles()
    with (
        open_classifier(file, bundle, run, changes, threshold, reader) as classifier,
        sorting_into(sort_into, classifier.classes) if sort_into else nullcontext() as sorter,
    ):
        results = classifier.classify(images_under(paths, reader, sort_into))
        printer = PRINTERS["json" if as_json else format or "table"](classifier, top)
        for result in results:
            if sorter:
                sorter.place(Path(str(result.image)), result.label)
            printer.write(result)
    if not printer.count:
        raise skipped.refuse_all()
    show_warning(skipped.warning())
    printer.finish(skipped.files)
    if sorter:
        moved = f", and moved {sorter.moved:,} whose answers have changed" * bool(sorter.moved)
        log.info(f"Copied {sorter.copied:,} images into {sort_into}{moved}.")
    show_caveat(classifier.bundle)
