"""Warnings about bundles whose weights limit what their results mean."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from onesdaug.bundle.manifest import Manifest
from onesdaug.files import DATA, file_digest, key_of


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
