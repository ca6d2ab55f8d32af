"""An exported bundle: a folder with a manifest. Its paths are relative, so it can be moved."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onesdaug import migrations
from onesdaug.bundle.caveats import DENOISING
from onesdaug.bundle.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SHALLOW,
    SMALL,
    TEXT,
    Graph,
    Manifest,
    Preprocessing,
    StoredFile,
)
from onesdaug.bundle.recipe import load_recipe
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, for_caller, option
from onesdaug.files import file_digest, key_of, write_atomically
from onesdaug.portable import located, portable
from onesdaug.schema import refuse_newer, validate
from onesdaug.text import read_json


@dataclass(frozen=True)
class Bundle:
    """A folder of exported graphs, with the manifest that describes them."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        """Read a folder's manifest, and check its version, fields and checksum."""
        path = folder / MANIFEST
        if not os.path.lexists(path):
            raise InputError(
                f"There is no bundle at {folder}: it has no {MANIFEST}. Make one with "
                f"`onesdaug export`, or name another folder{for_caller(' with --bundle', '')}."
            )
        data = read_json(path, "Copy the bundle again, or repeat its export.")
        refuse_newer(path, data, FORMAT_VERSION, "format_version")
        checksum = data.pop("checksum", None) if isinstance(data, dict) else None
        manifest = validate(Manifest, data, f"{path} is damaged; export the bundle again")
        if checksum not in (None, migrations.manifest_checksum(data)):
            raise InputError(
                f"{path} has been altered, and no longer describes its graphs. Copy the bundle "
                "again, or repeat its export with the options that you want."
            )
        manifest = migrations.upgrade_manifest(manifest)
        recipe = manifest.recipe.with_paths(lambda stored: located(stored, folder))
        return cls(folder, manifest.model_copy(update={"recipe": recipe}))

    def save(self) -> None:
        """Write the manifest atomically, with its checksum and with no absolute path."""
        recipe = self.manifest.recipe.with_paths(lambda path: portable(path, self.folder))
        manifest = self.manifest.model_copy(update={"recipe": recipe})
        data = manifest.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        text = json.dumps(data | {"checksum": key_of(data)}, indent=2)
        write_atomically(self.folder / MANIFEST, text + "\n")

    def with_graphs(self, graphs: Iterable[Graph]) -> Bundle:
        """Return a copy in which these graphs replace those of the same names."""
        merged = self.manifest.graphs | {graph.name: graph for graph in graphs}
        return Bundle(self.folder, self.manifest.model_copy(update={"graphs": merged}))

    @property
    def preprocessing(self) -> Preprocessing:
        """How an image is made a square for the encoder."""
        preprocessing = self.manifest.graphs["encode"].preprocessing
        assert preprocessing is not None  # The manifest's validator saw to it.
        return preprocessing

    @property
    def width(self) -> int:
        """The length of a feature vector."""
        return self.manifest.graphs["encode"].outputs["features"].shape[0]

    @property
    def reads_names(self) -> bool:
        """Whether it has a text tower, which turns class names into vectors."""
        return TEXT in self.manifest.graphs

    @property
    def small_side(self) -> int | None:
        """The side of the pictures that the small network takes, or None if it has none."""
        graph = self.manifest.graphs.get(SMALL)
        return graph.inputs["image"].shape[0] if graph else None

    @property
    def encoder_key(self) -> str:
        """A hash of the encoder's weights and preprocessing.

        Enrolments and tuned settings store this and `generator_key`. Both stay the same across a
        new export, target or precision.
        """
        recipe, sizing = self.manifest.recipe.encoder, self.preprocessing
        return key_of(
            self.manifest.weight_digests.get("encoder"),
            [
                sizing.resize,
                sizing.crop,
                sizing.squash,
                sizing.filter,
                recipe.mean,
                recipe.std,
                recipe.output,
            ],
            *["pad"] * sizing.pad,
        )

    @property
    def generator_key(self) -> str | None:
        """A hash of the weights and options that generate views, or None with no generator."""
        recipe, one = self.manifest.recipe, self.manifest.recipe.generator
        if not recipe.generates:
            return None
        return key_of(
            {n: digest for n, digest in self.manifest.weight_digests.items() if n != "encoder"},
            [one.size, one.prompt, one.negative_prompt, one.attention, one.tiled_vae],
            recipe.upscaler_sides,
            *recipe.view_fit_key,
        )

    @property
    def max_batch(self) -> int:
        """The most images that the whole chain of graphs takes at once."""
        graphs = self.manifest.graphs
        return min(graphs[name].max_batch for name in ("encode", "denoise") if name in graphs)

    @property
    def cache(self) -> Path:
        """The folder of files that make later runs faster. All of them can be made again."""
        return self.folder / "cache"

    def settings(self, start: Mapping[str, object] | None = None, **changes: object) -> Settings:
        """Return the recipe's default settings, overridden by `start` and then by `changes`.

        Settings that this bundle cannot run are refused.
        """
        settings = self.manifest.recipe.defaults.replace(**(start or {})).replace(**changes)
        graphs = self.manifest.graphs
        if settings.views and not self.manifest.recipe.generates:
            raise InputError(
                f"The bundle at {self.folder} has no generator, so it cannot make views. Give "
                f"{option('views', 0)}, or export {_with_generator()}."
            )
        if settings.reuse_interval > 1 and "denoise" in graphs and SHALLOW not in graphs:
            raise InputError(
                f"The bundle at {self.folder} cannot reuse features. Give "
                f"{option('reuse_interval', 1)}, or export with "
                f"{for_caller('--feature-reuse', 'feature reuse')}."
            )
        if settings.head in ("adapted", "pool") and settings.head not in graphs["encode"].classes:
            command = "onesdaug adapt" + " --keep-pool" * (settings.head == "pool")
            raise InputError(
                f"The bundle at {self.folder} has no {settings.head} head. Give "
                f"{option('head', 'prototype')}, or a bundle from `{command}`."
            )
        return settings

    def generating(self, **changes: object) -> Settings:
        """Return settings as `settings` does, for a caller that needs at least one view."""
        if not self.manifest.recipe.generates:
            raise InputError(
                f"The bundle at {self.folder} has no generator, so it cannot make views. Export "
                f"{_with_generator()}."
            )
        settings = self.settings({"views": max(1, self.manifest.recipe.defaults.views)}, **changes)
        if not settings.views:
            raise InputError(
                f"With 0 views there is nothing to make. Give {option('views', 1)} or more."
            )
        return settings

    def how_to_export(self, options: str) -> str:
        """Return the instruction to export the same models again, with these other options."""
        recipe = self.manifest.recipe
        ours, usual = (
            one.encoder.model_dump(exclude={"small_network"})
            for one in (recipe, load_recipe("edge"))
        )
        if recipe.name == "edge" and ours == usual:
            return f"run `onesdaug export --recipe edge {options}`"
        return f"repeat its export with `{options}`"

    def refuse_random(self, graphs: Iterable[str]) -> None:
        """Raise `InputError` if any of these graphs, which a result needs, has random weights."""
        random = self.manifest.random_graphs
        if not (needed := [name for name in graphs if name in random]):
            return
        remedy = "Export it with trained weights"
        if DENOISING.issuperset(needed) and {"encode", "perturb"}.isdisjoint(random):
            remedy += f", or give {option('noise', 0)}"
        elif "encode" not in random:
            remedy += f", or give {option('views', 0)}"
        raise InputError(
            f"The bundle at {self.folder} has random weights in {', '.join(random)}, so this run's "
            f"result would mean nothing. {remedy}. To time the bundle, use `onesdaug bench`."
        )

    def check_trained(self, settings: Settings) -> None:
        """Refuse settings with which every image would go through a graph of random weights."""
        graphs = ["encode", *["perturb", "decode"] * bool(settings.views)]
        self.refuse_random([*graphs, *(DENOISING if settings.views and settings.noise else ())])

    def path(self, file: StoredFile, *, verify: bool = False) -> Path:
        """Return a stored file's path, after checking its size, and its digest if `verify`."""
        fault = fault_in(self.folder, file, verify=verify)
        if fault and file.path.startswith("engines/"):
            raise InputError(
                f"{self.folder / file.path} {fault}. Run: onesdaug build --bundle {self.folder}"
            )
        if fault:
            raise InputError(
                f"{self.folder / file.path} {fault}. Copy the whole bundle again, or repeat its "
                "export, which remakes only what is damaged."
            )
        return self.folder / file.path

    def arrays(self, file: StoredFile) -> dict[str, np.ndarray]:
        """Read a stored `.npz` file, after checking its digest."""
        return read_arrays(self.path(file, verify=True))

    def head_weights(self) -> dict[str, np.ndarray]:
        """Read the weights of the head that came with the encoder. Most encoders have none."""
        stored = self.manifest.graphs["encode"].head
        return self.arrays(stored) if stored else {}


def _with_generator() -> str:
    return for_caller("without `--generator none`", "a bundle that has a generator")


def fault_in(folder: Path, file: StoredFile, *, verify: bool = True) -> str | None:
    """Return what is wrong with a stored file, such as "is missing", or None if it is intact."""
    path = folder / file.path
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != file.size:
        return f"has {path.stat().st_size} bytes where it should have {file.size}"
    if verify and file_digest(path) != file.sha256:
        return "has changed since it was written"
    return None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read every array of an `.npz` file, refusing pickled objects."""
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
