"""The classifiers that turn features into answers. `base.py` has their interface."""

from __future__ import annotations

from pkgutil import resolve_name

from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.heads.base import Head
from onesdaug.settings import HEADS


def make_head(settings: Settings) -> Head:
    """Make the head that the settings name. One that `takes_weights` does not have them yet."""
    return resolve_name(HEADS[settings.head]).from_settings(settings)
