"""Every setting of a run, defined once.

Validation (`bundle/settings.py`), the command line's options (`cli/groups.py`) and the Python
API's arguments are all made from these fields. This module imports nothing heavy, so that `--help`
stays quick.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, TypeVar, get_args

from onesdaug import limits

HEADS = {
    "auto": "onesdaug.fewshot.heads.auto:AutoHead",
    "prototype": "onesdaug.fewshot.heads.prototype:PrototypeHead",
    "logistic": "onesdaug.fewshot.heads.logistic:LogisticHead",
    "ridge": "onesdaug.fewshot.heads.ridge:RidgeHead",
    "lda": "onesdaug.fewshot.heads.lda:LdaHead",
    "adapted": "onesdaug.fewshot.heads.adapted:AdaptedHead",
    "pool": "onesdaug.fewshot.heads.adapted:AdaptedHead",
}
"""The `module:class` of the `Head` for each value of the `head` setting."""
Unset = TypeVar("Unset")
"""The type of a setting that was left out: None in the Python API, and nothing once validated."""


@dataclass(frozen=True)
class Definition:
    """The type, help text and limits of one setting."""

    kind: Any
    help: str
    default: object
    """The value for a recipe or a stored file that lacks the setting, or `...` if required."""
    scoring: bool
    """True if it changes how features are scored, and not the features themselves."""
    bounds: Mapping[str, Any]
    """The limits on its value, as arguments of pydantic's `Field`."""


def _setting(help: str, default: object = ..., *, scoring: bool = False, **bounds: float) -> Any:
    metadata = {"help": help, "default": default, "scoring": scoring, "bounds": bounds}
    return field(default=None, metadata=metadata)


@dataclass(kw_only=True, eq=False, repr=False)
class ViewSettings(Generic[Unset]):
    """The settings that generate an image's views, and weigh them against the original."""

    views: int | Unset = _setting("Generated views of each image.", ge=0, le=limits.VIEWS)
    noise: float | Unset = _setting("Noise level, from 0 to 1.", ge=0, le=1)
    noise_map: Literal["variance", "strength"] | Unset = _setting(
        "How a noise level selects the first step."
    )
    schedule_steps: int | Unset = _setting("Steps in the whole schedule.", ge=1, le=500)
    sampler: Literal["ddim", "dpm++", "lcm"] | Unset = _setting(
        "The diffusion sampler. `lcm` needs an LCM-LoRA.", "ddim"
    )
    steps: int | Unset = _setting("The most steps from the start time; 0 for all.", 0, ge=0, le=500)
    guidance: float | Unset = _setting("Guidance scale, 1 or more.", ge=1, le=100)
    guided_share: float | Unset = _setting(
        "Guide only this first share of the steps.", 1.0, ge=0, le=1
    )
    reuse_interval: int | Unset = _setting(
        "Run the whole UNet only every N steps.", 1, ge=1, le=500
    )
    adapter_scale: float | Unset = _setting("Strength of the image conditioning.", ge=0, le=10)
    shape_tweak: bool | Unset = _setting("Warp each view.")
    original_weight: float | Unset = _setting(
        "The original's share against its views.", scoring=True, ge=0, le=1
    )
    seed: int | Unset = _setting("Seeds the warps, the noise and any episodes.", ge=0)


@dataclass(kw_only=True, eq=False, repr=False)
class ClassifierSettings(ViewSettings[Unset]):
    """All the settings: those of the views, and those that turn features into answers."""

    gate: float | Unset = _setting(
        "Give views only to queries with a smaller margin; 1 for all.",
        1.0,
        scoring=True,
        ge=0,
        le=1,
    )
    head: str | Unset = _setting(
        "The classifier on the features. `adapted` and `pool` need a bundle from `adapt`.",
        "prototype",
        scoring=True,
    )
    logistic_c: float | Unset = _setting(
        "The logistic head's C. More fits the examples closer.", 1.0, scoring=True, ge=1e-6, le=1e6
    )
    ridge_penalty: float | Unset = _setting(
        "The ridge head's penalty. Less fits the examples closer.", 0.1, scoring=True, ge=1e-6
    )
    lda_shrinkage: float | Unset = _setting(
        "How far the lda head shrinks its covariance to a sphere.", 0.5, scoring=True, ge=1e-3, le=1
    )
    names: bool | Unset = _setting(
        "Let auto and ridge use class names, if the bundle has a text tower.", True, scoring=True
    )
    light_views: bool | Unset = _setting(
        "Let auto and ridge also learn from the examples in other light.", False, scoring=True
    )
    calibrate: bool | Unset = _setting(
        "Make the scores probabilities. auto, ridge and lda always do.", True, scoring=True
    )
    metric: Literal["euclidean", "cosine"] | Unset = _setting(
        "How a query is compared with a class.", scoring=True
    )
    # Where a recipe leaves it out, export takes the one that the encoder was trained with.
    temperature: float | Unset = _setting(
        "Divides the logits, in the place of --calibrate.", 1.0, scoring=True, ge=1e-6
    )


DEFINITIONS = {
    one.name: Definition(get_args(one.type)[0], **one.metadata)
    for one in fields(ClassifierSettings)
}
SCORING = tuple(name for name, one in DEFINITIONS.items() if one.scoring)
"""The names of the settings that change no feature."""
OF_GENERATOR = (*(one.name for one in fields(ViewSettings)), "gate")
"""The names of the settings that do nothing to an image that gets no views."""
