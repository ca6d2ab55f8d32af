"""`onesdaug enroll`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import (
    progress_display,
    show,
    show_caveat,
    show_json,
    show_table,
    show_warning,
)
from onesdaug.cli.read_options import DATASETS, read_options
from onesdaug.cli.settings import Changes, settings_options
from onesdaug.errors import InputError, option
from onesdaug.inputs.options import ReadOptions

if TYPE_CHECKING:
    from onesdaug.fewshot.enrolment import Enrolment
    from onesdaug.inputs.skipping import SkippedFiles


@settings_options(default="the file's, else the recipe's")
@read_options(*DATASETS, "label")
def enroll(
    out: Annotated[
        Path, Option(metavar="FILE", help="The enrolment. One that exists is added to.")
    ],
    support: Annotated[
        Path | None, Argument(help="A folder per class, or a CSV. Leave it out to list or remove.")
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    remove: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Remove a class. It can be repeated.")
    ] = None,
    remove_example: Annotated[
        list[str] | None, Option(metavar="CLASS/FILE", help="Remove one example, by name or id.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", help="Make the file hold SUPPORT and nothing else.")
    ] = False,
    images: options.Images = None,
    per_class: options.PerClass = None,
    skip_unreadable: options.SkipUnreadable = False,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    tuned: options.Tuned = True,
    *,
    changes: Changes,
    reading: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Augment labelled examples once, and save them for `classify` and `serve`."""
    from onesdaug.inputs.datasets import load_dataset
    from onesdaug.workflows.enroll import update_enrolment
    from onesdaug.workflows.running import RunOptions

    if reading and not support:
        raise InputError(
            f"{option(next(iter(reading)))} needs examples to enrol. Give a folder or a CSV."
        )
    with progress_display() as progress:
        data = load_dataset(support, images, ReadOptions(**reading), progress) if support else None
        found = update_enrolment(
            out,
            data.first(per_class) if data else None,
            bundle,
            changes,
            RunOptions(backend, batch_size, compile),
            remove=remove or (),
            remove_examples=remove_example or (),
            replace=replace,
            tuned=tuned,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
    _show(found.enrolment, out, found.skipped, as_json)
    show_warning(found.skipped.warning())
    if found.bundle:
        show_caveat(found.bundle)


def _show(enrolment: Enrolment, path: Path, skipped: SkippedFiles, as_json: bool) -> None:
    if as_json:
        settings = enrolment.header.settings.model_dump()
        found = {"settings": settings, "classes": enrolment.listing(), "skipped": skipped.files}
        show_json({"file": str(path), "precision": enrolment.header.precision, **found})
        return
    show_table(["class", "examples"], [(name, str(n)) for name, n in enrolment.counts.items()])
    views = enrolment.header.settings.views
    made = f", made in {enrolment.header.precision}" if enrolment.header.precision else ""
    show(f"\n{path} holds these, with {views} view{'s' * (views != 1)} of each example{made}.")
