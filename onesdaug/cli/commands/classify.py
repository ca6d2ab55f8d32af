"""`onesdaug classify`."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat, tee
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
    regions: options.RegionsFile = None,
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
    from onesdaug.classifier import bundle_for, open_classifier
    from onesdaug.classifier.feature_cache import user_cache
    from onesdaug.classifier.images import ImageStream
    from onesdaug.classifier.sorting import sorting_into
    from onesdaug.inputs.folders.listing import images_under, is_video
    from onesdaug.inputs.lists.regions import regions_of
    from onesdaug.inputs.reader import SkippedFiles
    from onesdaug.runtime.shared import SharedChain
    from onesdaug.teach.notes import given_labels

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both choose the output. Give one.")
    if sort_into and any(is_video(path) or path.resolve() == sort_into.resolve() for path in paths):
        raise InputError("--sort-into takes images and no video, and needs a folder of its own.")
    reader = replace(reader, videos=not sort_into)
    skipped, overruled = reader.skipped or SkippedFiles(), 0
    with (
        SharedChain(bundle_for(file, bundle), run) as chain,
        user_cache(chain.folder) as cache,
        ExitStack() as stack,
    ):
        classifier = open_classifier(
            chain,
            file,
            changes,
            threshold=threshold,
            reader=reader,
            cache=cache,
            regions=regions_of(regions),
        ).check_ready()
        if sort_into and classifier.regions:
            raise InputError("A picture with named regions has no one folder. Drop --sort-into.")
        sorter = sort_into and stack.enter_context(sorting_into(sort_into, classifier.classes))
        listing = images_under(paths, reader, sort_into)
        given = given_labels(classifier.enrolment, file) if sorter else {}
        # They are read before a model loads.
        stream = classifier.read(listing, identify=bool(given), regions=classifier.regions)
        images, asked = tee(stream) if given else (repeat(None), stream)
        printer = PRINTERS["json" if as_json else format or "table"](classifier, top)
        results = classifier.classify(ImageStream(asked, stream.total) if given else stream)
        for result, image in zip(results, images, strict=False):
            label = given.get(image.id, result.label) if image else result.label
            overruled += label != result.label
            if sorter:
                sorter.place(Path(str(result.image)), label)
            printer.write(result)
    if not printer.count:
        raise skipped.refuse_all()
    show_warning(skipped.warning())
    printer.finish(skipped.files)
    if sorter:
        moved = f", and moved {sorter.moved:,} whose answers have changed" * bool(sorter.moved)
        log.info(f"Copied {sorter.copied:,} images into {sort_into}{moved}.")
    if overruled:
        log.info(
            f"{overruled:,} went by the labels that you gave in `teach`, not by their answers."
        )
    show_caveat(classifier.bundle)
