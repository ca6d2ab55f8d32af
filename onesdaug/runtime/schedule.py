"""From a noise level to the steps of DDIM (Song et al., 2021) that undo it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onesdaug.errors import InputError
from onesdaug.recipe import Settings


@dataclass(frozen=True)
class Step:
    """The next latents are `keep` x latents + `add` x predicted noise."""

    time: int
    keep: float
    add: float


@dataclass(frozen=True)
class Plan:
    """The first latents are `signal` x the image's latents + `noise` x Gaussian noise."""

    signal: float
    noise: float
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Schedule:
    alphas: np.ndarray
    """ᾱ, the share of the variance that is signal, at each training timestep."""
    final_alpha: float
    """ᾱ after the last step."""

    def plan(self, settings: Settings) -> Plan:
        stride = len(self.alphas) // settings.schedule_steps
        times = np.arange(settings.schedule_steps) * stride + 1  # "Leading" spacing, offset 1.
        if stride == 0 or times[-1] >= len(self.alphas):
            raise InputError(
                f"This generator has {len(self.alphas)} timesteps, too few for a schedule of "
                f"{settings.schedule_steps} steps. Lower --schedule-steps."
            )
        if settings.noise == 0:
            return Plan(1.0, 0.0, ())
        if settings.noise_map == "variance":
            count = int(np.abs(1 - self.alphas[times] - settings.noise**2).argmin()) + 1
        else:
            count = max(1, int(settings.schedule_steps * settings.noise))
        steps = tuple(self.step(int(time), int(time) - stride) for time in times[:count][::-1])
        alpha = float(self.alphas[steps[0].time])
        return Plan(alpha**0.5, (1 - alpha) ** 0.5, steps)

    def step(self, time: int, next_time: int) -> Step:
        alpha = float(self.alphas[time])
        following = float(self.alphas[next_time]) if next_time >= 0 else self.final_alpha
        keep = (following / alpha) ** 0.5
        return Step(time, keep, (1 - following) ** 0.5 - keep * (1 - alpha) ** 0.5)

    @classmethod
    def from_tables(cls, tables: dict[str, np.ndarray]) -> Schedule:
        return cls(tables["alphas"], float(tables["final_alpha"]))
