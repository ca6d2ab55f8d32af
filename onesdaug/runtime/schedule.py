"""From a noise level to the steps that undo it, for each sampler.

DDIM is Song et al., 2021; DPM-Solver++ 2M is Lu et al., 2022; LCM is Luo et al., 2023. A step of
any of them is a weighted sum, so one graph serves all three.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, option

# How latent consistency models were distilled.
_LCM_TIMES = 50
_LCM_STEPS = 4
_LCM_TIME_SCALE = 10
_LCM_SIGMA = 0.5


@dataclass(frozen=True)
class Step:
    """One denoising step, as the weights of a sum.

    The next latents are `keep` x latents + `add` x predicted noise + `carry` x `carried`.
    """

    time: int
    keep: float
    add: float
    clean: tuple[float, float]
    """The weights of the latents and the predicted noise in its estimate of the clean latents."""
    carry: float = 0.0
    carried: Literal["estimate", "noise"] | None = None
    """What `carry` multiplies: the previous step's estimate, or fresh noise."""
    guided: bool = True
    shallow: bool = False
    """Whether the UNet's deep features are those of an earlier step."""

    def constants(self, guidance: float, adapter_scale: float) -> np.ndarray:
        """Return the `step` input of the denoise graph."""
        weights = [self.keep, self.add, self.carry, *self.clean]
        return np.array([*weights, guidance, adapter_scale], np.float32)


@dataclass(frozen=True)
class StepPlan:
    """How much noise to add to an image's latents, and the steps that then remove it.

    The first latents are `signal` x the image's latents + `noise` x Gaussian noise.
    """

    signal: float
    noise: float
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Schedule:
    """A diffusion model's noise schedule, from which each sampler's steps are computed."""

    alphas: np.ndarray
    """ᾱ, the share of the variance that is signal, at each training timestep."""
    final_alpha: float
    """ᾱ after the last step of DDIM."""

    def plan(self, settings: Settings) -> StepPlan:
        """Return the starting noise and the steps for the settings' noise level and sampler."""
        times = self._times(settings)
        if not times:
            return StepPlan(1.0, 0.0, ())
        solve = {"ddim": self._ddim, "dpm++": self._dpm, "lcm": self._lcm}[settings.sampler]
        guided = math.ceil(round(settings.guided_share * len(times), 6)) * (settings.guidance > 1)
        steps = [
            # The first unguided step runs whole, since the stored features have two branches.
            replace(
                step, guided=i < guided, shallow=i % settings.reuse_interval > 0 and i != guided
            )
            for i, step in enumerate(solve(times))
        ]
        alpha = float(self.alphas[times[0]])
        return StepPlan(alpha**0.5, (1 - alpha) ** 0.5, tuple(steps))

    def step(self, time: int, next_time: int) -> Step:
        """Return the DDIM step from one timestep to the next. A negative `next_time` is the end."""
        return self._towards(time, self.alphas[next_time] if next_time >= 0 else self.final_alpha)

    @classmethod
    def from_tables(cls, tables: dict[str, np.ndarray]) -> Schedule:
        """Read the schedule from the arrays that a bundle stores."""
        return cls(tables["alphas"], float(tables["final_alpha"]))

    def _times(self, settings: Settings) -> list[int]:
        stride = len(self.alphas) // settings.schedule_steps
        times = np.arange(settings.schedule_steps) * stride + 1  # "Leading" spacing, offset 1.
        if stride == 0 or times[-1] >= len(self.alphas):
            raise InputError(
                f"This generator has {len(self.alphas)} timesteps, too few for a schedule of "
                f"{settings.schedule_steps} steps. Lower {option('schedule_steps')}."
            )
        if settings.noise == 0:
            return []
        if settings.noise_map == "variance":
            count = int(np.abs(1 - self.alphas[times] - settings.noise**2).argmin()) + 1
        else:
            count = max(1, int(settings.schedule_steps * settings.noise))
        start = times[count - 1]
        if settings.sampler == "lcm":
            known = np.arange(1, _LCM_TIMES + 1) * (len(self.alphas) // _LCM_TIMES) - 1
            known = known[np.abs(known - start).argmin() :: -1]
            taken = min(settings.steps or _LCM_STEPS, len(known))
            return known[np.arange(taken) * len(known) // taken].tolist()
        if 0 < settings.steps < count:
            return (
                np.linspace(start, 0, settings.steps, endpoint=False).round().astype(int).tolist()
            )
        return times[count - 1 :: -1].tolist()

    def _towards(self, time: int, following: float) -> Step:
        alpha = float(self.alphas[time])
        clean = alpha**-0.5, -((1 / alpha - 1) ** 0.5)
        signal, noise = float(following) ** 0.5, (1 - float(following)) ** 0.5
        return Step(time, signal * clean[0], signal * clean[1] + noise, clean)

    def _ddim(self, times: list[int]) -> list[Step]:
        return [self.step(time, following) for time, following in pairwise([*times, -1])]

    def _dpm(self, times: list[int]) -> list[Step]:
        """Return DPM-Solver++ 2M steps: DDIM's, corrected by how the estimate moved.

        The first and last steps are first-order.
        """
        steps = [*self._ddim(times)[:-1], self._towards(times[-1], 1.0)]
        alphas = self.alphas[times]
        lengths = np.diff(np.log(alphas / (1 - alphas)) / 2)
        for i in range(1, len(times) - 1):
            step = steps[i]
            pull = (
                -(alphas[i + 1] ** 0.5) * math.expm1(-lengths[i]) * lengths[i] / lengths[i - 1] / 2
            )
            keep, add = step.keep + pull * step.clean[0], step.add + pull * step.clean[1]
            steps[i] = replace(step, keep=keep, add=add, carry=-pull, carried="estimate")
        return steps

    def _lcm(self, times: list[int]) -> list[Step]:
        """Return LCM steps. Each goes to clean latents, and all but the last add fresh noise."""
        steps = []
        for time, alpha in zip(times, [*self.alphas[times[1:]].tolist(), 1.0], strict=True):
            clean, scaled = self._towards(time, 1.0).clean, _LCM_TIME_SCALE * time
            length = math.hypot(scaled, _LCM_SIGMA)
            skip, out = alpha**0.5 * (_LCM_SIGMA / length) ** 2, alpha**0.5 * scaled / length
            step = Step(time, skip + out * clean[0], out * clean[1], clean, (1 - alpha) ** 0.5)
            steps.append(replace(step, carried="noise") if alpha < 1 else step)
        return steps
