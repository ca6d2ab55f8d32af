"""The generator's graphs in a row: images go in, and their views stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onesdaug.bundle import Bundle, upscale_graph
from onesdaug.engines.base import Buffer, Buffers
from onesdaug.engines.device import Device, Engine
from onesdaug.recipe import Settings
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.images import identity, square
from onesdaug.runtime.schedule import Schedule


@dataclass(frozen=True)
class Source:
    """What the host makes of an image, which it can do while the device is busy."""

    identity: int
    pixels: np.ndarray
    """A square of the generator's size, or of an upscaler's."""


@dataclass(frozen=True)
class Decoded:
    """Views of some images of the batch. The next `Decoded` overwrites them."""

    pictures: Buffer
    """At the generator's size."""
    for_encoder: Buffer


class Augmenter:
    """Call `prepare` with up to `batch` sources, then `generate` for each of their views."""

    def __init__(
        self, bundle: Bundle, device: Device, load: Callable[[str], Engine], batch: int
    ) -> None:
        assert bundle.manifest.tables is not None  # `Bundle.settings` refuses views without them.
        self._recipe = bundle.manifest.recipe
        self._device = device
        self._load = load
        self._condition, self._perturb, self._denoise, self._decode = (
            load(name) for name in ("condition", "perturb", "denoise", "decode")
        )
        self._upscalers: dict[int, tuple[Engine, Buffer]] = {}

        self._pictures = self._perturb.allocate("picture", batch)
        self._drawn = {n: self._perturb.allocate(n, batch) for n in ("warp", "vae_noise", "noise")}
        self._mix = self._perturb.allocate("mix")
        self._image_kv = self._denoise.allocate("image_kv", batch)
        self._latents = [self._denoise.allocate("latents", batch) for _ in range(2)]
        # Decoding needs the most memory of any stage, so it takes fewer images at a time.
        decoded = min(batch, self._decode.graph.max_batch)
        self._decoded = {n: self._decode.allocate(n, decoded) for n in ("picture", "image")}

        tables = bundle.arrays(bundle.manifest.tables)
        self.schedule = Schedule.from_tables(tables)
        self._time_table = tables["time"]
        self._context = {name: self._denoise.allocate(name) for name in ("text_kv", "blank_kv")}
        for name, buffer in self._context.items():
            device.upload(buffer, tables[name])

        self._step_buffers: list[dict[str, Buffer]] = []
        self._step_count = 0
        self._settings: Settings | None = None
        self._identities: list[int] = []

    def source(self, image: Image.Image) -> Source:
        short, sides = min(image.size), self._recipe.upscaler_sides
        side = self._recipe.generator.size
        if sides and short <= self._recipe.small_side:
            side = min(sides, key=lambda side: (abs(side - short), -side))
        pixels = square(image, side)
        return Source(identity(pixels if image.size == (side, side) else image), pixels)

    def prepare(self, sources: Sequence[Source]) -> None:
        """Upscale and condition: the work that all views of an image share."""
        self._identities = [source.identity for source in sources]
        for row, source in enumerate(sources):
            self.upscale(source, row)
        self._condition.run(
            picture=self._pictures.rows(0, len(sources)),
            image_kv=self._image_kv.rows(0, len(sources)),
        )

    def upscale(self, source: Source, row: int = 0) -> Buffer:
        """Put an image on the device at the generator's size: by the upscaler if it is small."""
        picture, side = self._pictures.rows(row, row + 1), len(source.pixels)
        if side == self._recipe.generator.size:
            self._device.upload(picture, source.pixels[None])
            return picture
        if side not in self._upscalers:
            engine = self._load(upscale_graph(side))
            self._upscalers[side] = engine, engine.allocate("image")
        engine, small = self._upscalers[side]
        self._device.upload(small, source.pixels[None])
        engine.run(image=small, picture=picture)
        return picture

    def generate(self, view: int, settings: Settings) -> Iterator[Decoded]:
        """One view of each prepared image, in order, a few images at a time."""
        self._configure(settings)
        count = len(self._identities)
        latents = self._latents[0].rows(0, count)
        draws = [
            draw_view(settings.seed, i, view, latents.shape[1:], shape_tweak=settings.shape_tweak)
            for i in self._identities
        ]
        drawn = {name: buffer.rows(0, count) for name, buffer in self._drawn.items()}
        for name, buffer in drawn.items():
            self._device.upload(buffer, np.array([getattr(draw, name) for draw in draws]))
        picture = self._pictures.rows(0, count)
        self._perturb.run(picture=picture, mix=self._mix, latents=latents, **drawn)

        steps = self._steps(count)
        self._denoise.loop(steps)
        latents = steps[-1]["next_latents"] if steps else latents

        chunk = self._decoded["picture"].shape[0]
        for start in range(0, count, chunk):
            size = min(chunk, count - start)
            outputs = {name: buffer.rows(0, size) for name, buffer in self._decoded.items()}
            self._decode.run(latents=latents.rows(start, start + size), **outputs)
            yield Decoded(outputs["picture"], outputs["image"])

    def _steps(self, count: int) -> list[Buffers]:
        """The buffers of each step. The two for the latents take turns."""
        latents, spare = (buffer.rows(0, count) for buffer in self._latents)
        context = self._context | {"image_kv": self._image_kv.rows(0, count)}
        steps: list[Buffers] = []
        for constants in self._step_buffers[: self._step_count]:
            steps.append({"latents": latents, "next_latents": spare, **constants, **context})
            latents, spare = spare, latents
        return steps

    def _configure(self, settings: Settings) -> None:
        """Give each step its constants on the device, so that the loop uploads nothing."""
        if settings == self._settings:
            return
        self._settings = None
        plan = self.schedule.plan(settings)
        while len(self._step_buffers) < len(plan.steps):
            self._step_buffers.append({n: self._denoise.allocate(n) for n in ("time", "step")})
        self._device.upload(self._mix, np.array([plan.signal, plan.noise], np.float32))
        for step, buffers in zip(plan.steps, self._step_buffers, strict=False):
            constants = [step.keep, step.add, settings.guidance, settings.adapter_scale]
            self._device.upload(buffers["step"], np.array(constants, np.float32))
            self._device.upload(buffers["time"], self._time_table[step.time])
        self._step_count = len(plan.steps)
        self._settings = settings
