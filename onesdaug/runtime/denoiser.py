"""The denoising loop: each step's graph, constants and buffers, all ready on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import groupby

import numpy as np

from onesdaug.bundle.manifest import SHALLOW, Graph
from onesdaug.bundle.settings import Settings
from onesdaug.engines.base import Buffer, Buffers
from onesdaug.engines.device import Device, Engine
from onesdaug.runtime.schedule import StepPlan


def denoising_tflop(graphs: Mapping[str, Graph], plan: StepPlan) -> float:
    """Return the arithmetic of all the steps of one view."""
    used = [(graphs[SHALLOW if step.shallow else "denoise"], step) for step in plan.steps]
    return sum(graph.tflop if step.guided else graph.tflop_unguided or 0 for graph, step in used)


class Denoiser:
    """Runs the UNet's steps on the buffer `latents`. Call `configure`, `condition` and `run`."""

    def __init__(
        self,
        device: Device,
        load: Callable[[str], Engine],
        tables: Mapping[str, np.ndarray],
        latents: Buffer,
    ) -> None:
        self._device = device
        self._load = load
        self._batch = batch = latents.shape[0]
        self._condition = load("condition")
        self._whole = whole = load("denoise")
        self._shallow: Engine | None = None
        self._time_table = tables["time"]
        self._image_kv = whole.allocate("image_kv", batch)
        self._latents = latents
        self._spare, *self._estimates = (whole.allocate("latents", batch) for _ in range(3))
        self._nothing = self._filled("carried", np.zeros(latents.shape, np.float32))
        blank = self._filled("blank_kv", tables["blank_kv"])
        # Keyed by whether a step is guided. The conditioned branch is the last, or the only one.
        self._context: dict[bool, dict[str, Buffer]] = {}
        self._deep: dict[bool, Buffer] = {}
        for guided, branches in ((True, 2), (False, 1)):
            self._context[guided] = {
                "blank_kv": blank,
                "text_kv": self._filled("text_kv", tables["text_kv"][-branches:], branches),
                "conditioned": self._filled(
                    "conditioned", np.array([0, 1][-branches:], np.float32), branches
                ),
            }
            if "deep" in whole.graph.outputs:
                self._deep[guided] = whole.allocate("deep", batch, branches)
        self._constants: list[dict[str, Buffer]] = []
        self._noise: list[Buffer] = []
        self._plan = StepPlan(1.0, 0.0, ())
        self._loops: dict[int, list[tuple[Engine, list[Buffers]]]] = {}

    @property
    def fresh_noises(self) -> int:
        """The number of noise arrays that `run` needs for each image, to add between steps."""
        return sum(step.carried == "noise" for step in self._plan.steps)

    def configure(self, plan: StepPlan, settings: Settings) -> None:
        """Give each step its constants on the device, so that the loop uploads nothing."""
        self._plan, self._loops = plan, {}
        while len(self._constants) < len(plan.steps):
            self._constants.append({n: self._whole.allocate(n) for n in ("time", "step")})
        while len(self._noise) < self.fresh_noises:
            self._noise.append(self._whole.allocate("carried", self._batch))
        if self._shallow is None and any(step.shallow for step in plan.steps):
            self._shallow = self._load(SHALLOW)
        for step, buffers in zip(plan.steps, self._constants, strict=False):
            constants = step.constants(settings.guidance, settings.adapter_scale)
            self._device.upload(buffers["step"], constants)
            self._device.upload(buffers["time"], self._time_table[step.time])

    def condition(self, pictures: Buffer) -> None:
        """Compute the adapter's keys and values for these pictures, which all their views share."""
        self._condition.run(picture=pictures, image_kv=self._image_kv.rows(0, pictures.shape[0]))

    def run(self, noises: np.ndarray) -> Buffer:
        """Run every step, and return the last latents.

        `noises` is (images, `fresh_noises`, ...).
        """
        count = len(noises)
        for buffer, noise in zip(self._noise, noises.swapaxes(0, 1), strict=False):
            self._device.upload(buffer.rows(0, count), noise)
        if count not in self._loops:
            self._loops[count] = self._lay_out(count)
        for engine, runs in self._loops[count]:
            engine.loop(runs)
        return (self._spare if len(self._plan.steps) % 2 else self._latents).rows(0, count)

    def _lay_out(self, count: int) -> list[tuple[Engine, list[Buffers]]]:
        """Assign each step its buffers, and group consecutive steps that use the same engine.

        Latents and estimates each alternate between two buffers.
        """
        latents, runs = (self._latents, self._spare), []
        for i, step in enumerate(self._plan.steps):
            carried = self._estimates[1 - i % 2] if step.carried == "estimate" else self._nothing
            batched = {
                "latents": latents[i % 2],
                "next_latents": latents[1 - i % 2],
                "estimate": self._estimates[i % 2],
                "carried": self._noise[i] if step.carried == "noise" else carried,
                "image_kv": self._image_kv,
            } | ({"deep": self._deep[step.guided]} if self._deep else {})
            buffers = {name: buffer.rows(0, count) for name, buffer in batched.items()}
            engine = self._shallow if self._shallow and step.shallow else self._whole
            runs.append((engine, buffers | self._constants[i] | self._context[step.guided]))
        return [
            (engine, [buffers for _, buffers in stretch])
            for engine, stretch in groupby(runs, lambda run: run[0])
        ]

    def _filled(self, name: str, values: np.ndarray, branches: int = 2) -> Buffer:
        buffer = self._whole.allocate(name, self._batch, branches)
        self._device.upload(buffer, values)
        return buffer
