"""Timing one round of one encoder, for a bundle with no generator, and onesdaug's own encoder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np
from PIL import Image
from typing_extensions import override

from onesdaug import progress
from onesdaug.bench.ours import describe_chain
from onesdaug.bench.timing import (
    BenchJob,
    LevelTiming,
    Repeats,
    Round,
    SystemInfo,
    peak_memory,
    picture_path,
    repeat,
    sample_images,
)
from onesdaug.bundle import Bundle
from onesdaug.runtime.chain import Chain

_WARM_UP = Repeats(least=3, most=3, seconds=0)
"""Three warm-up runs: a GPU records its work in the second, and replays it from the third."""


class EncoderSystem(ABC):
    """An image encoder that the bench can time: onesdaug's or a peer's."""

    about: SystemInfo

    @abstractmethod
    def encode(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the features of one batch, on the host."""

    @abstractmethod
    def in_use(self) -> int:
        """Return the bytes of device memory in use."""

    def close(self) -> None:  # noqa: B027 - a peer's process simply ends.
        """Release the system's resources. By default, do nothing."""


class OurEncoder(EncoderSystem):
    """onesdaug's own encoder, with no generated views, as a system for the bench to time."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._settings = bundle.settings(views=0)
        self._chain = Chain(
            bundle, job.target, job.batch_size, compile=job.compile, allow_random=True
        )
        self.about = describe_chain(self._chain)

    @override
    def encode(self, images: Sequence[Image.Image]) -> np.ndarray:
        return np.concatenate([one.features for one in self._chain.embed(images, self._settings)])

    @override
    def in_use(self) -> int:
        return self._chain.device.backend.memory.in_use()

    @override
    def close(self) -> None:
        self._chain.close()


def measure_encoder_round(job: BenchJob, start: Callable[[], EncoderSystem]) -> Round:
    """Start a system, warm it up, and time single images and then batches."""
    batch = sample_images(job.side, job.batch_size or 1)
    began = perf_counter()
    with closing(start()) as system:
        one, many = partial(system.encode, batch[:1]), partial(system.encode, batch)
        np.save(picture_path(job, job.system, 0), one())  # Some systems load at their first run.
        load_seconds = perf_counter() - began
        warmup_seconds = sum(repeat(one, _WARM_UP))
        progress.update("timing one image")
        with peak_memory(system.in_use) as readings:
            seconds = repeat(one, job.repeats)
        progress.update(f"timing batches of {len(batch)}")
        for _ in range(_WARM_UP.least if system.about.on_gpu else 1):
            many()
        few = Repeats(least=1, most=min(5, job.repeats.most), seconds=job.repeats.seconds)
        rate = len(batch) / median(repeat(many, few))
    timed = LevelTiming(
        steps=0,
        seconds=seconds,
        peak_bytes=max(readings),
        tflop=0,
        stages={},
        images_per_second=rate,
    )
    return Round(
        about=system.about,
        load_seconds=load_seconds,
        warmup_seconds=warmup_seconds,
        batch_size=len(batch),
        levels=[timed],
        apart={},
    )
