"""What was built: a folder with a manifest. Every path in it is relative, so it can be moved."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import Field, field_validator, model_validator

from onesdaug.errors import InputError
from onesdaug.files import file_digest, key_of, write_atomically
from onesdaug.recipe import Filter, Recipe, Settings
from onesdaug.schema import Schema, refuse_newer, validate
from onesdaug.text import read_json

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LARGE_BATCH = 4
HEALTH = "health"
"""An output of every graph: one number an image, which is finite unless its result is not."""
SHALLOW = "denoise-shallow"
"""The graph of a step that reuses deep features."""

Target = str
"""The name of a row of `engines.table.BACKENDS`."""
Form = Literal["cpu", "gpu"]
FORMS: tuple[Form, ...] = get_args(Form)
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
"""A `bf16` graph is stored in FP32, and its networks run in BF16 where the processor has it."""
EIGHT_BITS: tuple[Precision, ...] = ("int8", "fp8")
Int8Form = Literal["signed", "unsigned", "requantised"]
GraphName = Annotated[str, Field(pattern=r"^[a-z]+(-\d+|-[a-z]+)?$")]


class StoredFile(Schema):
    path: str
    size: int
    sha256: str

    @field_validator("path")
    @classmethod
    def _inside(cls, path: str) -> str:
        parsed = PureWindowsPath(path)  # Understands both kinds of separator.
        if parsed.anchor or ".." in parsed.parts:
            raise ValueError("the path leads outside the bundle")
        return path

    @classmethod
    def of(cls, file: Path, path: str) -> StoredFile:
        """Describe `file`, which is or will be at `path` in its bundle."""
        return cls(path=path, size=file.stat().st_size, sha256=file_digest(file))


class TensorSpec(Schema):
    dtype: Literal["uint8", "float16", "float32"]
    shape: tuple[int, ...]
    """Without the batch axis, which comes first if `batched`."""
    batched: bool
    branched: bool = False
    """Whether `shape` starts with the guidance branches, of which a run has two or one."""

    def full_shape(self, batch: int, branches: int = 2) -> tuple[int, ...]:
        shape = (branches, *self.shape[1:]) if self.branched else self.shape
        return (batch, *shape) if self.batched else shape


class Preprocessing(Schema):
    """How an image is resized and cropped for the encoder. Its graph does the normalising."""

    resize: int
    """The short side after resizing, or both sides if `squash`."""
    crop: int
    squash: bool = False
    filter: Filter = "bicubic"
    odd_margin: Literal["floor", "round"] = "floor"
    """How an odd margin is halved: transformers floors it and torchvision rounds it."""

    def offset(self, side: int) -> int:
        margin = side - self.crop
        return round(margin / 2) if self.odd_margin == "round" else margin // 2


class Quantisation(Schema):
    """How a graph was brought to 8 bits, and how well it agrees with the unquantised graph."""

    int8_form: Int8Form | None
    range_images: int
    held_out_images: int
    error: float
    """On the held-out images."""
    tolerance: float
    share: float
    """Of the operations in convolutions and linear layers, the part that is in 8 bits."""
    returned: tuple[str, ...]
    """The layers that went back to higher precision to meet the tolerance."""
    allows_bf16: bool
    """Whether it met the tolerance with its other layers in BF16, so that they may run in it."""


class Graph(Schema):
    name: GraphName
    precision: Precision
    max_batch: int = Field(ge=1)
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    onnx: StoredFile
    """In standard operators."""
    fused: Annotated[dict[Form, StoredFile], Field(min_length=len(FORMS))]
    """The same graph on the same weights, with ONNX Runtime's fused operators."""
    marked: StoredFile | None = None
    """The same before those operators are spelt out. Quantisation starts from it."""
    weights: StoredFile
    probe: StoredFile
    error: float
    """Against the original model, as measured at export."""
    tolerance: float
    largest_activation: float
    fp32_parts: tuple[str, ...]
    """Modules of an FP16 graph that stay in FP32 because they would overflow."""
    tflop: float
    """For one image."""
    tflop_unguided: float | None = None
    quantisation: Quantisation | None = None
    # The rest are for the encoder.
    preprocessing: Preprocessing | None = None
    head: StoredFile | None = None
    """The weights of a FEAT head, or of the linear heads in `classes`."""
    classes: dict[Literal["adapted", "pool"], tuple[str, ...]] = Field(default_factory=dict)
    temperature: float = 1.0
    usage: str | None = None
    """In words, for the user to check."""

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return self.inputs | self.outputs

    @property
    def kind(self) -> str:
        """The name without its variant: `upscale` for `upscale-84`."""
        return self.name.partition("-")[0]

    @property
    def int8_form(self) -> Int8Form | None:
        return self.quantisation.int8_form if self.quantisation else None

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
        """The batch and the number of branches of a run, from the shapes of its inputs."""
        batch = next(shapes[name][0] for name, spec in self.inputs.items() if spec.batched)
        branches = (shapes[n][spec.batched] for n, spec in self.inputs.items() if spec.branched)
        return batch, next(branches, 2)

    @property
    def files(self) -> list[StoredFile]:
        optional = [file for file in (self.marked, self.head) if file]
        return [self.onnx, *self.fused.values(), self.weights, self.probe, *optional]

    @property
    def is_large(self) -> bool:
        """Whether one image fills a device. Export gives such a graph a low `max_batch`."""
        return self.max_batch <= LARGE_BATCH


class EngineRecord(Schema):
    file: StoredFile
    library: Literal["tensorrt_rtx", "tensorrt"]
    version: str
    gpu: str | None
    """The GPU that it was built for, or None for TensorRT-RTX's portable form."""
    cards: tuple[str, ...] = ()
    """The kinds of card that it was built for by name, such as `sm86`."""
    weights_bytes: int | None = None
    activation_bytes: int | None = None
    """Both are the builder's figures for the GPU, and this one is for the graph's largest batch."""


class Manifest(Schema):
    format_version: Literal[1, 2] = 2
    target: Annotated[Target, Field(pattern=r"^[a-z]{1,20}$")]
    weights: Literal["trained", "random"]
    recipe: Recipe
    graphs: dict[GraphName, Graph]
    tables: StoredFile | None
    engines: dict[GraphName, EngineRecord] = Field(default_factory=dict)
    weight_digests: dict[str, str]
    libraries: dict[str, str]

    @property
    def engine_bytes(self) -> int | None:
        """The GPU memory of all engines' weights and of the block that their activations share."""
        sizes = [(one.weights_bytes, one.activation_bytes) for one in self.engines.values()]
        known = [(w, a) for w, a in sizes if w is not None and a is not None]
        if not sizes or len(known) < len(sizes):
            return None
        return sum(weights for weights, _ in known) + max(block for _, block in known)

    @model_validator(mode="after")
    def _complete(self) -> Manifest:
        missing = [name for name in graph_names(self.recipe) if name not in self.graphs]
        if self.recipe.generates and self.tables is None:
            missing.append("tables")
        if "encode" in self.graphs and self.graphs["encode"].preprocessing is None:
            missing.append("preprocessing")
        if missing:
            raise ValueError(f"it lacks {', '.join(missing)}")
        for file in self.files:
            if not re.fullmatch(r"(graphs|engines)/[\w-][\w./-]{0,200}", file.path, re.ASCII):
                raise ValueError(f"{file.path!r} is not the path of a graph or an engine")
        return self

    @property
    def files(self) -> list[StoredFile]:
        files = [file for graph in self.graphs.values() for file in graph.files]
        files += [self.tables] if self.tables else []
        return files + [engine.file for engine in self.engines.values()]


def _checksum(data: dict[str, Any]) -> str:
    """Of what no file's digest covers, and what would change a result without a sign."""
    shaping = ("inputs", "outputs", "max_batch", "tolerance", "preprocessing", "classes")
    graphs = {name: [one.get(key) for key in shaping] for name, one in data["graphs"].items()}
    models = [data["recipe"][part] for part in ("encoder", "generator", "upscaler")]
    return key_of(graphs, models, data["weights"], data["weight_digests"])


def graph_names(recipe: Recipe) -> list[str]:
    """The graphs that a bundle of this recipe has."""
    names = ["encode", *map(upscale_graph, recipe.upscaler_sides)]
    if recipe.generates:
        names += ["condition", "perturb", "denoise", "decode"]
        names += [SHALLOW] * recipe.generator.feature_reuse
    return names


def upscale_graph(side: int) -> str:
    return f"upscale-{side}"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        path = folder / MANIFEST
        if not os.path.lexists(path):
            raise InputError(
                f"There is no bundle at {folder}: it has no {MANIFEST}. Make one with "
                "`onesdaug export`, or name another folder with --bundle."
            )
        data = read_json(path, "Copy the bundle again, or repeat its export.")
        refuse_newer(path, data, FORMAT_VERSION, "format_version")
        checksum = data.pop("checksum", None) if isinstance(data, dict) else None
        manifest = validate(Manifest, data, f"{path} is damaged; export the bundle again")
        if checksum not in (None, _checksum(data)):
            raise InputError(
                f"{path} has been altered, and no longer describes its graphs. Copy the bundle "
                "again, or repeat its export with the options that you want."
            )
        return cls(folder, manifest)

    def save(self) -> None:
        data = self.manifest.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
        text = json.dumps(data | {"checksum": _checksum(data)}, indent=2)
        write_atomically(self.folder / MANIFEST, text + "\n")

    def with_graphs(self, graphs: Iterable[Graph]) -> Bundle:
        """A copy in which these replace the graphs of the same names."""
        merged = self.manifest.graphs | {graph.name: graph for graph in graphs}
        return Bundle(self.folder, self.manifest.model_copy(update={"graphs": merged}))

    @property
    def preprocessing(self) -> Preprocessing:
        preprocessing = self.manifest.graphs["encode"].preprocessing
        assert preprocessing is not None  # The manifest's validator saw to it.
        return preprocessing

    @property
    def width(self) -> int:
        """Of a feature vector."""
        return self.manifest.graphs["encode"].outputs["features"].shape[0]

    @property
    def encoder_key(self) -> str:
        """Files store this and `generator_key`. They outlive a new export, target or precision."""
        recipe, how = self.manifest.recipe.encoder, self.preprocessing
        return key_of(
            self.manifest.weight_digests.get("encoder"),
            [how.resize, how.crop, how.squash, how.filter, recipe.mean, recipe.std, recipe.output],
        )

    @property
    def generator_key(self) -> str | None:
        recipe, one = self.manifest.recipe, self.manifest.recipe.generator
        if not recipe.generates:
            return None
        return key_of(
            {n: digest for n, digest in self.manifest.weight_digests.items() if n != "encoder"},
            [one.size, one.prompt, one.negative_prompt, one.attention, one.tiled_vae],
            recipe.upscaler_sides,
        )

    @property
    def max_batch(self) -> int:
        """Of the whole chain."""
        graphs = self.manifest.graphs
        return min(graphs[name].max_batch for name in ("encode", "denoise") if name in graphs)

    @property
    def cache(self) -> Path:
        """What runs leave behind to go faster next time. All of it can be made again."""
        return self.folder / "cache"

    def settings(self, start: Mapping[str, object] | None = None, **changes: object) -> Settings:
        """The recipe's defaults, then `start`, then `changes`, if this bundle can run them."""
        settings = self.manifest.recipe.defaults.replace(**(start or {})).replace(**changes)
        graphs = self.manifest.graphs
        if settings.views and not self.manifest.recipe.generates:
            raise InputError(
                f"The bundle at {self.folder} has no generator, so it cannot make views. Give "
                "--views 0, or export without `--generator none`."
            )
        if settings.reuse_interval > 1 and "denoise" in graphs and SHALLOW not in graphs:
            raise InputError(
                f"The bundle at {self.folder} cannot reuse features. Give --reuse-interval 1, or "
                "export with --feature-reuse."
            )
        if settings.head in ("adapted", "pool") and settings.head not in graphs["encode"].classes:
            raise InputError(
                f"The bundle at {self.folder} has no {settings.head} head. Give --head prototype, "
                f"or a bundle from `onesdaug adapt{' --keep-pool' * (settings.head == 'pool')}`."
            )
        return settings

    def fixed_classes(self, settings: Settings) -> tuple[str, ...]:
        """Those of a head that was trained with the encoder, and that no example can change."""
        return self.manifest.graphs["encode"].classes.get(settings.head, ())  # type: ignore[arg-type]

    def generating(self, **changes: object) -> Settings:
        """As `settings`, for a caller that wants views and nothing else."""
        if not self.manifest.recipe.generates:
            raise InputError(
                f"The bundle at {self.folder} has no generator, so it cannot make views. Export "
                "without `--generator none`."
            )
        settings = self.settings({"views": max(1, self.manifest.recipe.defaults.views)}, **changes)
        if not settings.views:
            raise InputError("With 0 views there is nothing to make. Give --views 1 or more.")
        return settings

    def path(self, file: StoredFile, *, verify: bool = False) -> Path:
        """Where a stored file is. Its size is always checked, and its digest if `verify`."""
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
        return read_arrays(self.path(file, verify=True))


def fault_in(folder: Path, file: StoredFile, *, verify: bool = True) -> str | None:
    path = folder / file.path
    if not path.is_file():
        return "is missing"
    if path.stat().st_size != file.size:
        return f"has {path.stat().st_size} bytes where it should have {file.size}"
    if verify and file_digest(path) != file.sha256:
        return "has changed since it was written"
    return None


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
