"""Weights that limit what a bundle's results mean: which are random, and the warning for them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from onesdaug.bundle.manifest import SHALLOW, Manifest, graph_names
from onesdaug.bundle.recipe import NONE, PAPER_RECIPES, Recipe, Role, load_recipe
from onesdaug.files import DATA, file_digest, key_of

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


@cache
def _pocket_digest(folder: str, weights: str) -> str:
    files = [DATA / "pocket" / folder / name for name in ("config.json", weights)]
    return key_of([file_digest(file) for file in files])


def describe_weights(random_graphs: Sequence[str]) -> str:
    """Return the phrase by which a report says which graphs, if any, have random weights."""
    return f"random weights in {', '.join(random_graphs)}" if random_graphs else "trained weights"


def caveat(manifest: Manifest) -> str | None:
    """Return the warning for a bundle with random or pocket-model weights, or else None.

    The pocket model is recognised by its weights, so a copy under another name is too.
    """
    if manifest.random_graphs:
        return (
            f"This bundle has {describe_weights(manifest.random_graphs)}. Those graphs serve for "
            "timing only, and a run that needs one is refused."
        )
    digests = manifest.weight_digests
    conditioner = _pocket_digest("adapter/models/image_encoder", "model.safetensors")
    if digests.get("image_encoder") == conditioner or (
        manifest.recipe.generates and manifest.recipe.name == "pocket"
    ):
        return (
            "The pocket model knows Fashion-MNIST only. Its conditioner was trained with the "
            "labels of all ten classes, so a gain shows that the chain works and is no evidence "
            "for the paper's figures."
        )
    if digests.get("encoder") == _pocket_digest("encoder", "model.safetensors"):
        return "The pocket's encoder knows Fashion-MNIST only. For photos, export with --encoder."
    return manifest.teacher_caveat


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
