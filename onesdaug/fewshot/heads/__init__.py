"""The classifiers that turn features into answers. `base.py` has their interface."""

from __future__ import annotations

from collections.abc import Callable

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.heads.adapted import AdaptedHead
from onesdaug.fewshot.heads.auto import AutoHead
from onesdaug.fewshot.heads.base import Head
from onesdaug.fewshot.heads.feat import FeatHead
from onesdaug.fewshot.heads.lda import LdaHead
from onesdaug.fewshot.heads.logistic import LogisticHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.fewshot.heads.ridge import RidgeHead


def _prototypes(bundle: Bundle, settings: Settings) -> Head:
    """Use FEAT if the encoder came with its weights, and otherwise ProtoNet."""
    encode = bundle.manifest.graphs["encode"]
    kind = FeatHead if encode.head and not encode.classes else PrototypeHead
    return kind.from_bundle(bundle, settings)


SELF_CONTAINED: dict[str, type[Head]] = {
    kind.name: kind for kind in (AutoHead, LogisticHead, RidgeHead, LdaHead)
}
"""The heads that need nothing from a bundle."""
HEADS: dict[str, Callable[[Bundle, Settings], Head]] = {
    "prototype": _prototypes,
    **{name: kind.from_bundle for name, kind in SELF_CONTAINED.items()},
    "adapted": AdaptedHead.from_bundle,
    "pool": AdaptedHead.from_bundle,
}
"""How to make the head for each value of the `head` setting."""


def head_of(bundle: Bundle, settings: Settings) -> Head:
    """Make the head that the settings name, with any weights that the bundle stores for it."""
    return HEADS[settings.head](bundle, settings)
