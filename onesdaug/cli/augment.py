"""`onesdaug augment`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json
from onesdaug.cli.running import SKIP_HINT, Skipped, images_under, open_workers, show_caveat
from onesdaug.cli.settings import SCORING, Changes, settings_options
from onesdaug.errors import InputError
from onesdaug.progress import Progress

if TYPE_CHECKING:
    from onesdaug.runtime.augmenting.outputs import Outputs
    from onesdaug.runtime.augmenting.rendering import Request, Task


@settings_options(without=SCORING)
def augment(
    path: Annotated[Path, Argument(help="An image, or a folder to search for them.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the tree is mirrored.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    format: Annotated[
        Literal["png", "jpg", "webp", "tiff", "bmp"], Option(help="All but jpg are lossless.")
    ] = "png",
    warps: Annotated[bool, Option("--warps", help="Also write each view's warped image.")] = False,
    contact_sheet: Annotated[
        bool, Option("--contact-sheet", help="Also draw up to 50 images beside their views.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace views that other settings or models made.")
    ] = False,
    skip_unreadable: options.SkipUnreadable = False,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
    *,
    changes: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Write generated views of images. Run it again to go on where it stopped."""
    from onesdaug.bundle import Bundle
    from onesdaug.runtime.augmenting.outputs import LOG, open_outputs
    from onesdaug.runtime.augmenting.rendering import Request, render
    from onesdaug.runtime.decoding import check_images

    opened, skipped, records = Bundle.open(bundle), Skipped(), []
    request = Request(opened.generating(**changes), format, warps)
    if path.is_dir() and path.resolve().is_relative_to(out.resolve()):
        raise InputError(
            f"--out {out} holds the input, so views would become inputs. Give another."
        )
    with progress_display() as progress:
        tasks = _tasks(path, out, skipped if skip_unreadable else None, progress)
        with open_outputs(out, opened, request) as outputs:
            outputs.check(tasks, overwrite=overwrite, sheet=contact_sheet)
            todo = [task for task in tasks if not outputs.has(task)]
            if not skip_unreadable:
                check_images((task.file.path for task in todo), progress, SKIP_HINT)
            if todo:
                with open_workers(
                    opened, backend, batch_size, compile, ray, workers, progress
                ) as running:
                    for done, one in enumerate(running.map(partial(render, request), todo), 1):
                        progress.update("augmenting", done, len(todo))
                        if one.fault is None:
                            records.append(outputs.write(one, running.facts.backend))
                        elif skip_unreadable:
                            skipped.add(one.task.file.path, one.fault)
                        else:
                            raise InputError(one.fault)
            sheet = _draw(tasks, outputs, request, skipped, progress) if contact_sheet else None

    found = {
        "out": str(out),
        "backend": records[0].backend if records else None,
        "settings": request.settings.model_dump(exclude=set(SCORING)),
        "written": len(records),
        "up_to_date": len(tasks) - len(todo),
        "seconds": median(record.seconds for record in records) if records else None,
        "peak_mib": max((record.peak_mib for record in records), default=None),
        "contact_sheet": sheet and str(sheet),
        "skipped": skipped.files,
    }
    skipped.show()
    if not records and len(todo) == len(tasks):
        raise InputError("None of the images can be read. Give others.")
    if as_json:
        show_json(found)
    else:
        show(f"Augmented {len(records)} images into {out}; {found['up_to_date']} were up to date.")
        if records:
            show(
                f"The median was {found['seconds']:.3g} s an image, in at most "
                f"{found['peak_mib']:,.0f} MiB, on {found['backend']}. {out / LOG} has each one's."
            )
        if sheet:
            show(f"Contact sheet: {sheet}")
    show_caveat(opened)


def _tasks(path: Path, out: Path, skipped: Skipped | None, progress: Progress) -> list[Task]:
    from onesdaug.runtime.augmenting.rendering import Task
    from onesdaug.runtime.decoding import ImageFile

    root, tasks = path if path.is_dir() else path.parent, list[Task]()
    for image in images_under([path], out):
        progress.update("reading the images", len(tasks))
        try:
            tasks.append(Task(image.relative_to(root).as_posix(), ImageFile.at(image)))
        except InputError as error:
            if skipped is None:
                raise InputError(f"{error} {SKIP_HINT}") from error
            skipped.add(image, str(error))
    return tasks


def _draw(
    tasks: list[Task], outputs: Outputs, request: Request, skipped: Skipped, progress: Progress
) -> Path:
    from onesdaug.files import write_atomically
    from onesdaug.runtime.augmenting import sheet
    from onesdaug.runtime.augmenting.outputs import SHEET
    from onesdaug.runtime.augmenting.rendering import encoded

    unread = {file["image"] for file in skipped.files}
    shown = [task for task in tasks if str(task.file.path) not in unread]
    if len(shown) > sheet.ROWS:
        progress.note(f"The contact sheet shows {sheet.ROWS} of the images, evenly spaced.")
        shown = [shown[row * len(shown) // sheet.ROWS] for row in range(sheet.ROWS)]
    headings = ["original", *(ending.split(".")[1] for ending in request.endings)]
    rows = [(task.name, [task.file.path, *outputs.paths(task)]) for task in shown]
    write_atomically(outputs.folder / SHEET, encoded(sheet.contact_sheet(headings, rows), "png"))
    return outputs.folder / SHEET
