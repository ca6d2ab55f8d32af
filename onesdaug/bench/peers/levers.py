"""Giving a diffusers pipeline a bundle's speed levers, by schedulers and by hooks on the UNet."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from diffusers import DPMSolverMultistepScheduler, LCMScheduler
from torch.utils._pytree import tree_map_only

from onesdaug.runtime.schedule import Step


def scheduler_for(ddim: Any, sampler: str) -> Any:
    """Return a scheduler for `sampler` that takes any timesteps.

    DDIM is run as first-order DPM-Solver++, which is the same method.
    """
    if sampler == "lcm":
        return LCMScheduler.from_config(ddim.config)
    order, final = (2, "zero") if sampler == "dpm++" else (1, "sigma_min")
    return DPMSolverMultistepScheduler.from_config(
        ddim.config, solver_order=order, final_sigmas_type=final
    )


@contextmanager
def taking(unet: Any, steps: list[Step]) -> Iterator[None]:
    """Patch the UNet so that its next calls follow `steps`.

    An unguided step runs one branch, and a shallow step reuses deep features as DeepCache does.
    """
    last = unet.up_blocks[-1]
    deep = [*unet.down_blocks, unet.mid_block, *unet.up_blocks[:-1]]
    deep += [*last.resnets[:-1], *getattr(last, "attentions", [])[:-1]]
    whole, remaining, current = unet.forward, iter(steps), steps[0]

    def remembering(forward: Callable[..., Any]) -> Callable[..., Any]:
        kept: list[Any] = []

        def call(*args: object, **kwargs: object) -> Any:
            if not current.shallow:
                kept[:] = [forward(*args, **kwargs)]
            return kept[0]

        return call

    def one_step(sample: torch.Tensor, time: object, **given: Any) -> Any:
        nonlocal current
        current = next(remaining)
        if current.guided or not steps[0].guided:
            return whole(sample, time, **given)
        sample, given = tree_map_only(torch.Tensor, lambda t: t.chunk(2)[1], (sample, given))
        return (whole(sample, time, **given)[0].repeat(2, 1, 1, 1),)

    with ExitStack() as stack:
        stack.enter_context(patch.object(unet, "forward", one_step))
        for module in deep if any(step.shallow for step in steps) else ():
            if module is not None:
                stack.enter_context(patch.object(module, "forward", remembering(module.forward)))
        yield
