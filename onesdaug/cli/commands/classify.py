"""`onesdaug classify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import (
    progress_display,
    show_caveat,
    show_warning,
)
from onesdaug.cli.read_options import IMAGES, read_options
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.cli.streams import STREAMS, Format
from onesdaug.errors import InputError
from onesdaug.inputs.options import ReadOptions


@settings_options(default="the file's")
@read_options(*IMAGES)
def classify(
    file: Annotated[Path, Argument(help="What `enroll` wrote, or the bundle from `adapt`.")],
    paths: Annotated[list[Path], Argument(help="Images, and folders to search for them.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    format: Annotated[Format | None, Option(help="Default: table.")] = None,
    threshold: options.Threshold = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Give only the K best scores, the best first.")
    ] = None,
    skip_unreadable: options.SkipUnreadable = False,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    *,
    changes: Changes,
    reading: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Classify images among enrolled classes, printing each answer as it is ready."""
    from onesdaug.workflows.classify import classify_files
    from onesdaug.workflows.running import RunOptions

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} both choose the output. Give one.")
    with (
        progress_display() as progress,
        classify_files(
            file,
            paths,
            bundle,
            changes,
            RunOptions(backend, batch_size, compile),
            how=ReadOptions(**reading),
            threshold=threshold,
            top=top,
            skip_unreadable=skip_unreadable,
            progress=progress,
        ) as found,
    ):
        kind = STREAMS["json" if as_json else format or "table"]
        stream = kind(found.about, found.classes, found.examples, top)
        for answer in found.answers:
            stream.write(answer)
    show_warning(found.skipped.warning())
    stream.finish(found.skipped.files)
    show_caveat(found.bundle)
