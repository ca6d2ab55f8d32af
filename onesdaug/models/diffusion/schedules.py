"""A checkpoint's noise levels, as the scheduler class that it names would compute them."""

from __future__ import annotations

import inspect
from typing import Any

import diffusers
from diffusers import DDIMScheduler

from onesdaug.errors import InputError
from onesdaug.models.diffusion.families import V_PREDICTION, other_family
from onesdaug.models.sources import FoundModel, ModelSource

SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
_BETAS = ("beta_start", "beta_end", "beta_schedule")
_LEVELS = ("num_train_timesteps", "prediction_type", "rescale_betas_zero_snr", "set_alpha_to_one")
_DDIM_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")


def find_scheduler(source: ModelSource, pipeline: dict[str, Any]) -> FoundModel[DDIMScheduler]:
    """Find DDIM on the checkpoint's noise levels, whichever sampler the checkpoint names.

    `pipeline` is its `model_index.json`, which names the class if the scheduler's config does not.
    """
    file = source.file(SCHEDULER_CONFIG)
    config = source.read_json(file)
    with source.explaining():
        name = config.get("_class_name") or pipeline.get("scheduler", [None])[-1]
        implied = _implied(source.spec, config, name or DDIMScheduler.__name__)
        scheduler = DDIMScheduler.from_config(
            config,
            **implied,
            clip_sample=False,
            thresholding=False,
            steps_offset=1,
            timestep_spacing="leading",
        )
    if (predicts := scheduler.config.prediction_type) != "epsilon":
        other = f"a model that predicts {predicts}, and not the noise"
        raise other_family(source.spec, V_PREDICTION if predicts == "v_prediction" else other)
    found = source.part([file], lambda: scheduler)
    return found.read_with(implied) if implied else found


def _implied(spec: str, config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the settings that the named class implies, and that DDIM would not assume."""
    kind = getattr(diffusers, name.removeprefix("Flax"), None)
    own, ddim = _defaults(kind) if kind else {}, _defaults(DDIMScheduler)
    unset = config.get("_use_default_values", ())
    stated = {key: value for key, value in config.items() if key not in unset}
    needed = _BETAS if stated.get("trained_betas") is None else ()
    if own and "beta_start" not in own:
        raise other_family(spec, f"a model whose {name} has no schedule of betas")
    if lacking := [key for key in needed if key not in stated | own]:
        raise InputError(
            f"The generator {spec} has no {', '.join(lacking)} in {SCHEDULER_CONFIG}, and the "
            f"defaults of {name} are unknown here. Add them to that file."
        )
    implied = {
        key: own[key]
        for key in (*needed, *_LEVELS)
        if key not in stated and own.get(key, ddim[key]) != ddim[key]
    }
    if needed and kind and (own | stated)["beta_schedule"] not in _DDIM_SCHEDULES:
        betas = kind.from_config(config, rescale_betas_zero_snr=False).betas
        implied["trained_betas"] = betas.tolist()
    return implied


def _defaults(kind: Any) -> dict[str, Any]:
    """Return a class's default arguments. One whose package is not installed shows none."""
    arguments = inspect.signature(kind.__init__).parameters.values()
    return {one.name: one.default for one in arguments if one.default is not one.empty}
