"""Writing the views of every image in a tree, going on from where an earlier run stopped."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from PIL import Image, ImageDraw, ImageOps

from onesdaug import progress
from onesdaug.bundle import Bundle
from onesdaug.errors import InputError
from onesdaug.files import write_atomically
from onesdaug.inputs.folders.listing import images_under
from onesdaug.inputs.reader import DEFAULT_READER, Reader, SkippedFiles
from onesdaug.runtime.augmenting.outputs import SHEET, OutputFolder, open_outputs
from onesdaug.runtime.augmenting.rendering import ImageTask, ViewRequest, encoded, render
from onesdaug.runtime.cluster import open_workers
from onesdaug.runtime.shared import DeviceOptions
from onesdaug.settings import SCORING

log = logging.getLogger(__name__)
ROWS = 50
_TILE, _GAP, _CAPTION = 160, 4, 16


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
    run: DeviceOptions,
    *,
    reader: Reader = DEFAULT_READER,
    contact_sheet: bool = False,
    overwrite: bool = False,
) -> AugmentSummary:
    """Write the views of the images under `path` to the same places under `out`."""
    if path.is_dir() and path.resolve().is_relative_to(out.resolve()):
        raise InputError(
            f"--out {out} holds the input, so views would become inputs. Give another."
        )
    skipped, records = reader.skipped or SkippedFiles(), []
    tasks = _tasks(path, out, reader)
    with open_outputs(out, bundle, request) as outputs:
        outputs.check(tasks, overwrite=overwrite, sheet=contact_sheet)
        todo = [task for task in tasks if not outputs.has(task)]
        if not reader.skipped:
            reader.check(task.file.path for task in todo)
        if todo:
            with open_workers(bundle, run) as workers:
                for done, one in enumerate(workers.map(partial(render, request), todo), 1):
                    progress.update("augmenting", done, len(todo))
                    if one.fault is None:
                        records.append(outputs.write(one, workers.run_info.backend))
                    else:
                        reader.skip(one.task.file.path, InputError(one.fault))
        sheet = _draw(tasks, outputs, request, reader) if contact_sheet else None
    if not records and len(todo) == len(tasks):
        raise skipped.refuse_all()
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


def _tasks(path: Path, out: Path, reader: Reader) -> list[ImageTask]:
    root, tasks = path if path.is_dir() else path.parent, list[ImageTask]()
    for image in images_under([path], reader, out):
        progress.update("reading the images", len(tasks))
        try:
            tasks.append(ImageTask(image.relative_to(root).as_posix(), reader.file(image)))
        except InputError as error:
            reader.skip(image, error)
    return tasks


def _draw(
    tasks: list[ImageTask], outputs: OutputFolder, request: ViewRequest, reader: Reader
) -> Path:
    unread = {file["image"] for file in (reader.skipped or SkippedFiles()).files}
    shown = [task for task in tasks if str(task.file.path) not in unread]
    if len(shown) > ROWS:
        log.info(f"The contact sheet shows {ROWS} of the images, evenly spaced.")
        shown = [shown[row * len(shown) // ROWS] for row in range(ROWS)]
    headings = ["original", *(ending.split(".")[1] for ending in request.endings)]
    rows = [(task.name, [task.file.path, *outputs.paths(task)]) for task in shown]
    sheet = draw_contact_sheet(headings, rows, reader)
    write_atomically(outputs.folder / SHEET, encoded(sheet, "png"))
    return outputs.folder / SHEET


def draw_contact_sheet(
    headings: Sequence[str], rows: Sequence[tuple[str, list[Path]]], reader: Reader
) -> Image.Image:
    """Draw a grid of thumbnails under `headings`. Each row is a caption and its image files."""
    across, down = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new("RGB", (_GAP + across * len(headings), _CAPTION + down * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for column, heading in enumerate(headings):
        pen.text((_GAP + column * across, 2), heading, "black")
    for row, (name, paths) in enumerate(rows):
        top = _CAPTION + row * down
        for column, path in enumerate(paths):
            tile = ImageOps.pad(reader.load(path), (_TILE, _TILE), color="white")
            sheet.paste(tile, (_GAP + column * across, top))
        pen.text((_GAP, top + _TILE + 1), ascii(name)[1:-1], "black")  # The font has only Latin.
    return sheet
