"""Upgrading what earlier releases stored. `tests/stored` has an archive of every version.

Each reader passes its data through here, and then handles only today's format. Two things cannot be
upgraded as they are read: `feature_cache.move_out_of` moves a bundle's cache to the user's folder,
and `EnrolmentHeader.shrinks_first` cuts queries as an earlier region's examples were cut.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onesdaug.bundle.caveats import graphs_of, replaceable_models
from onesdaug.files import key_of

if TYPE_CHECKING:
    from onesdaug.bundle.manifest import Manifest
    from onesdaug.bundle.recipe import Role

_V3_DEFAULT_ACCEPT = 0.95
_V1_PICKLED_CLASSES = {
    "onesdaug.recipe": ("Settings",),
    "onesdaug.runtime.enrolment": ("Enrolment", "Entry", "Header"),
    "onesdaug.runtime.heads": ("Head",),
    "onesdaug.runtime.linear_heads": ("LinearHead",),
    "onesdaug.runtime.predictor": ("Predictor",),
}


def _new_defaults(settings: dict[str, Any], *, calibrate: bool) -> dict[str, Any]:
    """Return what replaces the defaults that an earlier release wrote out in full.

    The `edge` recipe, known by its head and its lack of generated views, now has light views.
    """
    is_edge = settings.get("head") == "auto" and not settings.get("views")
    return {"light_views": is_edge} | ({"calibrate": True} if calibrate else {})


def manifest_checksum(data: dict[str, Any]) -> str:
    """Hash a stored manifest. Version 1 covered only its models and the graphs' interfaces."""
    if data.get("format_version", 1) > 1:
        return key_of(data)
    shaping = ("inputs", "outputs", "max_batch", "tolerance", "preprocessing", "classes")
    graphs = {name: [one.get(key) for key in shaping] for name, one in data["graphs"].items()}
    models = [data["recipe"][part] for part in ("encoder", "generator", "upscaler")]
    return key_of(graphs, models, data["weights"], data["weight_digests"])


def upgrade_manifest(manifest: Manifest) -> Manifest:
    """Give an earlier manifest today's defaults, and say which parts are random."""
    version, recipe = manifest.format_version, manifest.recipe
    if version >= 5:
        return manifest
    defaults = _new_defaults(recipe.defaults.model_dump(), calibrate=version < 4)
    changes: dict[str, object] = {"recipe": recipe.replace(defaults=defaults)}
    if version < 4 and manifest.weights == "random":
        models = replaceable_models(manifest.recipe)
        # A student of random weights had its teacher's warning.
        untrained: list[Role] = ["encoder", *models] if manifest.teacher_caveat else [*models]
        changes["random_models"] = tuple(sorted(models))
        changes["random_graphs"] = graphs_of(manifest.recipe, untrained)
    return manifest.model_copy(update=changes)


def upgrade_tuned_settings(settings: dict[str, Any], version: int) -> dict[str, Any]:
    """Give earlier tuned settings today's defaults."""
    return settings | _new_defaults(settings, calibrate=version < 3) if version < 4 else settings


def upgrade_enrolment(header: Any) -> Any:
    """Give an earlier header today's defaults, where it has those of its time.

    Before version 6, its fit is dropped, since that merged photos which only look alike.
    """
    if not (isinstance(header, dict) and (version := header.get("version")) in (1, 2, 3, 4, 5, 6)):
        return header
    if version == 6:
        return header | {"version": 7}
    shrinks_first = bool(header.get("region")) and version < 5
    changes: dict[str, object] = {"version": 7, "fit": None, "shrinks_first": shrinks_first}
    if header.get("threshold") is None:
        changes["threshold"] = "auto"
    if version < 4 and header.get("accept") == _V3_DEFAULT_ACCEPT:
        changes["accept"] = None
    for name in ("settings", "query_settings"):
        if isinstance(header.get(name), dict):
            changes[name] = header[name] | _new_defaults(header[name], calibrate=version < 4)
    return header | changes


def upgrade_pickle(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade a pickled classifier. Version 1's enrolment stays a header and its features."""
    state = dict(state)
    if fitted := state.pop("_fitted", None):
        state["_enrolment"], state["_settings"] = fitted["enrolment"], fitted["settings"]
    if version < 5 and (settings := state.get("_settings")):
        state["_settings"] = settings | _new_defaults(settings, calibrate=version < 4)
    return state


class _StandIn(dict[str, Any]):
    """Collects the fields of an object whose class has moved."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state.get("__dict__", state))  # pydantic nests its fields under that key.


def register_stand_ins() -> type[Any]:
    """Make importable the modules that version 1 of the pickle names, and return their class."""
    for name, classes in _V1_PICKLED_CLASSES.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(classes, _StandIn))
    return _StandIn
