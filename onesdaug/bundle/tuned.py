"""The settings that `onesdaug tune` chose for a bundle, kept in its folder."""

from __future__ import annotations

import logging
from typing import Literal

from onesdaug import migrations
from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.errors import for_caller
from onesdaug.files import clear_abandoned, key_of, write_atomically
from onesdaug.portable import bare
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import read_json

log = logging.getLogger(__name__)
FILE = "tuned.json"
FORMAT_VERSION = 4


class TunedSettings(Schema):
    """The contents of `tuned.json`: the chosen settings, and what they were tuned for."""

    version: Literal[1, 2, 3, 4] = 4
    models: str
    """A key of the weights and the recipe that were tuned."""
    dataset: str
    device: str
    budget_ms: float
    settings: Settings


def models_key(bundle: Bundle) -> str:
    """Return a hash of the bundle's encoder and generator, to detect stale tuned settings."""
    return key_of(bundle.encoder_key, bundle.generator_key)


def save_tuned(bundle: Bundle, tuned: TunedSettings) -> None:
    """Write the tuned settings into the bundle's folder."""
    tuned = tuned.model_copy(update={"dataset": bare(tuned.dataset)})
    clear_abandoned(bundle.folder / FILE)
    write_atomically(bundle.folder / FILE, tuned.model_dump_json(indent=2) + "\n")


def tuned_settings(bundle: Bundle) -> dict[str, object]:
    """Return a bundle's tuned settings, as changes to the recipe's defaults.

    There are none if the bundle has not been tuned, or was tuned with other models.
    """
    path = bundle.folder / FILE
    if not path.is_file():
        return {}
    remedy = "run `onesdaug tune` again, or delete it"
    data = read_json(path, f"Correct it, {remedy}.")
    refuse_newer(path, data, FORMAT_VERSION)
    tuned = validate(TunedSettings, data, f"{path} is damaged; {remedy}")
    if tuned.models != models_key(bundle):
        log.warning(f"{path} was tuned for other models, so it is not used: {remedy}.")
        return {}
    # A program shows only warnings unless it sets logging up.
    getattr(log, for_caller("info", "warning"))(
        f"Using the settings tuned on {tuned.dataset} for {tuned.budget_ms:g} ms a query on "
        f"{tuned.device}. {for_caller('--no-tuned', f'Deleting {path}')} gives the recipe's."
    )
    return migrations.upgrade_tuned_settings(tuned.settings.model_dump(), tuned.version)
