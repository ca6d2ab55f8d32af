"""The pocket model's bundle, which ships already exported so that the demo needs no torch."""

from __future__ import annotations

import zipfile
from pathlib import Path

from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.manifest import MANIFEST, Manifest
from onesdaug.bundle.recipe import load_recipe
from onesdaug.files import DATA, write_atomically

ARCHIVE = DATA / "pocket-bundle.zip"
"""`scripts/export_pocket.py` writes it."""


def unpack_pocket_bundle(folder: Path) -> Bundle:
    """Write the bundle that `export --target cpu --recipe pocket` would, replacing any other."""
    with workspace.editing(folder), zipfile.ZipFile(ARCHIVE) as archive:
        shipped = Manifest.model_validate_json(archive.read(MANIFEST))
        for name in set(archive.namelist()) - {MANIFEST}:
            write_atomically(folder / name, archive.read(name))
        # `adapt`, `distill` and the bench's peers load the models again, from this installation.
        recipe = load_recipe("pocket").replace(encoder={"fit": shipped.recipe.encoder.fit})
        recipe = recipe.model_copy(update={"defaults": shipped.recipe.defaults})
        bundle = Bundle(folder, shipped.model_copy(update={"recipe": recipe}))
        workspace.commit(bundle)
    return bundle
