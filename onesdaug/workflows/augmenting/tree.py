"""Writing the views of every image in a tree, going on from where an earlier run stopped."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from onesdaug.bundle import Bundle
from onesdaug.errors import InputError
from onesdaug.files import write_atomically
from onesdaug.inputs.decoding import ImageFile, check_images
from onesdaug.inputs.folders import images_under
from onesdaug.inputs.options import DEFAULTS, ReadOptions
from onesdaug.inputs.skipping import SKIP_HINT, SkippedFiles
from onesdaug.progress import SILENT, Progress
from onesdaug.reports.contact_sheet import ROWS, draw_contact_sheet
from onesdaug.settings import SCORING
from onesdaug.workflows.augmenting.outputs import SHEET, OutputFolder, open_outputs
from onesdaug.workflows.augmenting.rendering import ImageTask, ViewRequest, encoded, render
from onesdaug.workflows.running import RunOptions


@dataclass(frozen=True)
class AugmentSummary:
    """What one run wrote. Its fields are the JSON keys of `onesdaug augment`."""

    out: str
    backend: str | None
    settings: dict[str, object]
    written: int
    up_to_date: int
    seconds: float | None
    """The median time for an image."""
    peak_mib: float | None
    contact_sheet: str | None
    skipped: SkippedFiles


def augment_tree(
    path: Path,
    out: Path,
    bundle: Bundle,
    request: ViewRequest,
    run: RunOptions,
    *,
    how: ReadOptions = DEFAULTS,
    contact_sheet: bool = False,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    progress: Progress = SILENT,
) -> AugmentSummary:
    """Write the views of the images under `path` to the same places under `out`."""
    if path.is_dir() and path.resolve().is_relative_to(out.resolve()):
        raise InputError(
            f"--out {out} holds the input, so views would become inputs. Give another."
        )
    skipped, records = SkippedFiles(), []
    tasks = _tasks(path, out, how, skipped if skip_unreadable else None, progress)
    with open_outputs(out, bundle, request) as outputs:
        outputs.check(tasks, overwrite=overwrite, sheet=contact_sheet)
        todo = [task for task in tasks if not outputs.has(task)]
        if not skip_unreadable:
            check_images((task.file.path for task in todo), how.bit_depth, progress, SKIP_HINT)
        if todo:
            with run.open_workers(bundle, progress) as workers:
                for done, one in enumerate(workers.map(partial(render, request), todo), 1):
                    progress.update("augmenting", done, len(todo))
                    if one.fault is None:
                        records.append(outputs.write(one, workers.run_info.backend))
                    elif skip_unreadable:
                        skipped.add(one.task.file.path, one.fault)
                    else:
                        raise InputError(one.fault)
        sheet = _draw(tasks, outputs, request, skipped, progress) if contact_sheet else None
    if not records and len(todo) == len(tasks):
        raise skipped.refuse_all(progress)
    return AugmentSummary(
        out=str(out),
        backend=records[0].backend if records else None,
        settings=request.settings.model_dump(exclude=set(SCORING)),
        written=len(records),
        up_to_date=len(tasks) - len(todo),
        seconds=median(record.seconds for record in records) if records else None,
        peak_mib=max((record.peak_mib for record in records), default=None),
        contact_sheet=str(sheet) if sheet else None,
        skipped=skipped,
    )


def _tasks(
    path: Path, out: Path, how: ReadOptions, skipped: SkippedFiles | None, progress: Progress
) -> list[ImageTask]:
    root, tasks = path if path.is_dir() else path.parent, list[ImageTask]()
    for image in images_under([path], how, out, skipped.add if skipped else None):
        progress.update("reading the images", len(tasks))
        try:
            file = ImageFile.at(image, how.bit_depth)
            tasks.append(ImageTask(image.relative_to(root).as_posix(), file))
        except InputError as error:
            if skipped is None:
                raise InputError(f"{error} {SKIP_HINT}") from error
            skipped.add(image, str(error))
    return tasks


def _draw(
    tasks: list[ImageTask],
    outputs: OutputFolder,
    request: ViewRequest,
    skipped: SkippedFiles,
    progress: Progress,
) -> Path:
    unread = {file["image"] for file in skipped.files}
    shown = [task for task in tasks if str(task.file.path) not in unread]
    if len(shown) > ROWS:
        progress.note(f"The contact sheet shows {ROWS} of the images, evenly spaced.")
        shown = [shown[row * len(shown) // ROWS] for row in range(ROWS)]
    headings = ["original", *(ending.split(".")[1] for ending in request.endings)]
    rows = [(task.name, [task.file.path, *outputs.paths(task)]) for task in shown]
    sheet = draw_contact_sheet(headings, rows, tasks[0].file.bit_depth if tasks else None)
    write_atomically(outputs.folder / SHEET, encoded(sheet, "png"))
    return outputs.folder / SHEET
