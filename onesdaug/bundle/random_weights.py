"""Which models `--random-weights` stands in for, and which graphs are then random."""

from __future__ import annotations

from collections.abc import Collection

from onesdaug.bundle.manifest import SHALLOW, graph_names
from onesdaug.bundle.recipe import NONE, PAPER_RECIPES, Recipe, Role, load_recipe

_GRAPH_KINDS: dict[Role, tuple[str, ...]] = {
    "encoder": ("encode",),
    "generator": ("denoise",),
    "adapter": ("condition",),
    "vae": ("perturb", "decode"),
    "lora": ("denoise",),
    "upscaler": ("upscale",),
}
DENOISING = frozenset({"condition", "denoise", SHALLOW})
"""The graphs that a view needs only if it has noise to remove."""


def replaceable_models(recipe: Recipe) -> frozenset[Role]:
    """Return the roles that the recipe fills with a model of `paper`, `fast` or `turbo`.

    Those are the architectures that can be built without a download.
    """
    built_in = [load_recipe(name) for name in PAPER_RECIPES]
    known = {pair for one in built_in for pair in one.models.items()}
    roles = frozenset(role for role, _ in known.intersection(recipe.models.items()))
    return roles if recipe.adapter.weights == built_in[0].adapter.weights else roles - {"adapter"}


def graphs_of(recipe: Recipe, roles: Collection[Role]) -> tuple[str, ...]:
    """Return the names of the graphs that hold the weights of any of these models."""
    kinds = {kind for role in roles for kind in _GRAPH_KINDS[role]}
    if "generator" in roles and recipe.vae.model == NONE:
        kinds.update(_GRAPH_KINDS["vae"])
    return tuple(name for name in graph_names(recipe) if name.partition("-")[0] in kinds)
