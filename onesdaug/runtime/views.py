"""The generator's graphs in a row: images go in, and their views stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import upscale_graph
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import Buffer
from onesdaug.engines.device import Device, Engine
from onesdaug.inputs.images.resizing import ViewSource
from onesdaug.runtime.denoiser import Denoiser
from onesdaug.runtime.draws import draw_view
from onesdaug.runtime.schedule import Schedule


@dataclass(frozen=True)
class DecodedViews:
    """Views of some images of the batch. The next `DecodedViews` overwrites them."""

    pictures: Buffer
    """At the generator's size."""
    for_encoder: Buffer


class ViewGenerator:
    """Generates views on the device: it upscales, conditions, perturbs, denoises and decodes.

    Call `prepare` with up to `batch` sources, then `generate` for each of their views. At noise 0
    there is nothing to remove, so the graphs that condition and denoise are never loaded.
    """

    def __init__(
        self, bundle: Bundle, device: Device, load: Callable[[str], Engine], batch: int
    ) -> None:
        assert bundle.manifest.tables is not None  # `Bundle.settings` refuses views without them.
        self._recipe = bundle.manifest.recipe
        self._device = device
        self._load = load
        self._batch = batch
        self._perturb, self._decode = map(load, ("perturb", "decode"))
        self._tables = bundle.arrays(bundle.manifest.tables)
        self.schedule = Schedule.from_tables(self._tables)
        self._upscalers: dict[int, tuple[Engine, Buffer]] = {}

        self._latents = self._perturb.allocate("latents", batch)
        self._pictures = self._perturb.allocate("picture", batch)
        # A tiny VAE draws no noise of its own.
        drawn = [n for n in ("warp", "vae_noise", "noise") if n in self._perturb.graph.inputs]
        self._drawn = {name: self._perturb.allocate(name, batch) for name in drawn}
        self._mix = self._perturb.allocate("mix")
        # Decoding needs the most memory of any stage, so it takes fewer images at a time.
        decoded = min(batch, self._decode.graph.max_batch)
        self._decoded = {n: self._decode.allocate(n, decoded) for n in ("picture", "image")}
        self._settings: Settings | None = None
        self._identities: list[int] = []
        self._is_conditioned = False

    def prepare(self, sources: Sequence[ViewSource]) -> Buffer:
        """Bring the images to the generator's size, and return those pictures."""
        self._identities, self._is_conditioned = [source.identity for source in sources], False
        for row, source in enumerate(sources):
            self.upscale(source, row)
        return self._pictures.rows(0, len(sources))

    def upscale(self, source: ViewSource, row: int = 0) -> Buffer:
        """Put an image on the device at the generator's size: by the upscaler if it is small."""
        picture, side = self._pictures.rows(row, row + 1), len(source.pixels)
        if side == self._recipe.generator.size:
            self._device.upload(picture, source.pixels[None])
            return picture
        engine, small = self.upscaler(side)
        self._device.upload(small, source.pixels[None])
        engine.run(image=small, picture=picture)
        return picture

    def upscaler(self, side: int) -> tuple[Engine, Buffer]:
        """Return the upscaler for images of this side, and its input. It loads on first use."""
        if side not in self._upscalers:
            engine = self._load(upscale_graph(side))
            self._upscalers[side] = engine, engine.allocate("image")
        return self._upscalers[side]

    def generate(self, view: int, settings: Settings) -> Iterator[DecodedViews]:
        """Yield view number `view` of each prepared image, in order, a few images at a time."""
        self.configure(settings)
        count = len(self._identities)
        picture, latents = self._pictures.rows(0, count), self._latents.rows(0, count)
        denoiser = self._denoiser if settings.noise else None
        if denoiser and not self._is_conditioned:
            denoiser.condition(picture)
            self._is_conditioned = True
        more = denoiser.fresh_noises if denoiser else 0
        draws = [
            draw_view(
                settings.seed, i, view, latents.shape[1:], more, shape_tweak=settings.shape_tweak
            )
            for i in self._identities
        ]
        drawn = {name: buffer.rows(0, count) for name, buffer in self._drawn.items()}
        for name, buffer in drawn.items():
            self._device.upload(buffer, np.array([getattr(draw, name) for draw in draws]))
        self._perturb.run(picture=picture, mix=self._mix, latents=latents, **drawn)
        if denoiser:
            latents = denoiser.run(np.array([draw.step_noises for draw in draws]))

        chunk = self._decoded["picture"].shape[0]
        for start in range(0, count, chunk):
            size = min(chunk, count - start)
            outputs = {name: buffer.rows(0, size) for name, buffer in self._decoded.items()}
            self._decode.run(latents=latents.rows(start, start + size), **outputs)
            yield DecodedViews(outputs["picture"], outputs["image"])

    def configure(self, settings: Settings) -> None:
        """Load the graphs that these settings need, and put their constants on the device."""
        if settings == self._settings:
            return
        self._settings = None
        plan = self.schedule.plan(settings)
        self._device.upload(self._mix, np.array([plan.signal, plan.noise], np.float32))
        if plan.steps:
            self._denoiser.configure(plan, settings)
        self._settings = settings

    @cached_property
    def _denoiser(self) -> Denoiser:
        return Denoiser(self._device, self._load, self._tables, self._latents)
