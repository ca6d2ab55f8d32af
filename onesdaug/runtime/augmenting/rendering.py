"""From image files to the encoded files of their views. Any worker can do it: it writes nothing."""

from __future__ import annotations

import io
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from PIL import Image

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import ImageFile
from onesdaug.inputs.images.resizing import warped
from onesdaug.runtime.chain import Chain, GeneratedViews
from onesdaug.runtime.draws import draw_view

Format = Literal["png", "jpg", "webp", "tiff", "bmp"]
_SAVING: dict[Format, dict[str, object]] = {
    "png": {"format": "PNG", "compress_level": 3},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
    "webp": {"format": "WEBP", "lossless": True},
    "tiff": {"format": "TIFF", "compression": "tiff_adobe_deflate"},
    "bmp": {"format": "BMP"},
}


@dataclass(frozen=True)
class ViewRequest:
    """What to write for each image: its views' settings, the file format, and whether warps too."""

    settings: Settings
    format: Format = "png"
    warps: bool = False

    @property
    def endings(self) -> list[str]:
        """The suffix of each output file, such as `.view1.png`.

        Each follows an input's whole name, so `a.jpg` and `a.png` stay apart.
        """
        kinds = ["view", "warp"][: 1 + self.warps]
        views = range(1, self.settings.views + 1)
        return [f".{kind}{view}.{self.format}" for kind in kinds for view in views]


@dataclass(frozen=True)
class ImageTask:
    """One input image to augment."""

    name: str
    """Its path relative to the input folder, with forward slashes."""
    file: ImageFile


@dataclass(frozen=True)
class RenderedViews:
    """One image's encoded output files, or in `fault` the reason that it could not be read."""

    task: ImageTask
    files: list[bytes]
    """The files' contents, in the order of `ViewRequest.endings`."""
    seconds: float = 0.0
    """An equal share of its batch's time."""
    peak_mib: float = 0.0
    """The peak memory of its batch."""
    fault: str | None = None


def encoded(picture: Image.Image, format: Format) -> bytes:
    """Return the bytes of a picture's file in this format."""
    file = io.BytesIO()
    picture.save(file, **_SAVING[format])  # type: ignore[arg-type]
    return file.getvalue()


def render(
    request: ViewRequest, chain: Chain, tasks: Sequence[ImageTask]
) -> Iterator[RenderedViews]:
    """Generate each image's views, and yield them as encoded files. Unreadable images come last.

    Pictures are compressed on another thread, while the device makes the next ones.
    """
    waiting: deque[ImageTask] = deque()
    faults: list[RenderedViews] = []
    encoding: deque[Future[RenderedViews]] = deque()

    def images() -> Iterator[Image.Image]:
        for task in tasks:
            try:
                image = task.file.load()
            except InputError as error:
                faults.append(RenderedViews(task, [], fault=str(error)))
            else:
                waiting.append(task)
                yield image

    with ThreadPoolExecutor(1) as encoder:
        for views, seconds, peak in _measured(chain, images(), request.settings):
            task = waiting.popleft()
            encoding.append(encoder.submit(_finish, request, task, views, seconds, peak))
            while encoding and (encoding[0].done() or len(encoding) > chain.batch_size):
                yield encoding.popleft().result()
        yield from (future.result() for future in encoding)
    yield from faults


def _measured(
    chain: Chain, images: Iterator[Image.Image], settings: Settings
) -> Iterator[tuple[GeneratedViews, float, float]]:
    chain.steps(settings)  # Loads the graphs, which is no part of an image's time.
    device, readings, before = chain.device, list[int](), chain.device.after_stage
    device.after_stage = lambda name: readings.append(device.backend.memory.in_use())
    try:
        generated = chain.generate(images, settings)
        while True:
            started = time.perf_counter()
            batch = [views for _, views in zip(range(chain.batch_size), generated, strict=False)]
            if not batch:
                return
            seconds, peak = (time.perf_counter() - started) / len(batch), max(readings) / 2**20
            readings.clear()
            yield from ((views, seconds, peak) for views in batch)
    finally:
        device.after_stage = before


def _finish(
    request: ViewRequest, task: ImageTask, views: GeneratedViews, seconds: float, peak: float
) -> RenderedViews:
    settings, pictures = request.settings, [Image.fromarray(one) for one in views.pictures]
    for view in range(settings.views if request.warps else 0):
        draw = draw_view(settings.seed, views.identity, view, (), shape_tweak=settings.shape_tweak)
        pictures.append(warped(views.start, draw.warp))
    return RenderedViews(task, [encoded(one, request.format) for one in pictures], seconds, peak)
