"""The schema of `manifest.json`, which describes a bundle's graphs, engines and files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, Literal, get_args

from pydantic import Field, field_validator, model_validator

from onesdaug.bundle.recipe import Filter, Fit, Recipe, Role
from onesdaug.files import file_digest
from onesdaug.schema import ExtendedSchema, Schema

FORMAT_VERSION = 6
MANIFEST = "manifest.json"
LARGE_BATCH, SMALL_BATCH = 4, 32
"""The most images that a large graph takes at once, and any other."""
FP16_LIMIT = 65504 / 2
"""Half of FP16's range, to leave room for images that drive a network harder than the samples."""
HEALTH = "health"
"""An output of every graph: one number an image, which is finite only if that image's result is."""
SHALLOW = "denoise-shallow"
"""The graph of a step that reuses deep features."""
TEXT = "text"
"""The optional graph that turns class names into vectors. Only enrolling loads it."""
SMALL = "small"
"""The optional graph of the small network. Only `watch` loads it."""

Target = str
"""The name of a row of `engines.table.BACKENDS`."""
Form = Literal["cpu", "gpu"]
FORMS: tuple[Form, ...] = get_args(Form)
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
"""A `bf16` graph is stored in FP32, and its networks run in 16 bits where those are faster."""
EIGHT_BITS: tuple[Precision, ...] = ("int8", "fp8")
Int8Form = Literal["signed", "unsigned", "requantised"]
GraphName = Annotated[str, Field(pattern=r"^[a-z]+(-\d+|-[a-z]+)?$")]


class StoredFile(Schema):
    """A file of a bundle: its relative path, its size in bytes and its digest."""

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
    """The type and shape of one input or output of a graph."""

    dtype: Literal["uint8", "int32", "float16", "float32"]
    shape: tuple[int, ...]
    """The shape without the batch axis, which comes first if `batched`."""
    batched: bool
    branched: bool = False
    """Whether `shape` starts with the guidance branches, of which a run has two or one."""

    def full_shape(self, batch: int, branches: int = 2) -> tuple[int, ...]:
        """Return the shape for a run with this batch size and number of guidance branches."""
        shape = (branches, *self.shape[1:]) if self.branched else self.shape
        return (batch, *shape) if self.batched else shape


class Preprocessing(ExtendedSchema):
    """How an image is made a square for the encoder. Its graph does the normalising."""

    extensions = ("pad",)
    resize: int
    """The short side after resizing, or both sides if `squash`, or the long side if `pad`."""
    crop: int
    squash: bool = False
    pad: bool = False
    filter: Filter = "bicubic"
    odd_margin: Literal["floor", "round"] = "floor"
    """How an odd margin is halved: transformers floors it and torchvision rounds it."""

    def fitted(self, fit: Fit) -> Preprocessing:
        """Return a copy that makes images square by `fit`. Only a crop keeps a margin to cut."""
        resize = self.resize if fit == "crop" else self.crop
        changes = {"resize": resize, "squash": fit == "squash", "pad": fit == "pad"}
        return self.model_copy(update=changes)

    def discarded(self, size: tuple[int, int]) -> float:
        """Return the share of an image of this width and height that is cut off."""
        whole = self.squash or self.pad
        return 1 - (self.crop / self.resize) ** 2 * (1 if whole else min(size) / max(size))

    def __str__(self) -> str:
        side, cut = self.resize, f", crop {self.crop}"
        if self.pad:
            return f"{self.filter} resize of the whole image, padded to {side} x {side}"
        if self.squash:
            return f"{self.filter} squash to {side} x {side}{cut * (self.crop < side)}"
        return f"{self.filter} resize to {side}{cut}"

    def offset(self, side: int) -> int:
        """Return where the centre crop starts, along a resized side of this many pixels."""
        margin = side - self.crop
        return round(margin / 2) if self.odd_margin == "round" else margin // 2


class Quantisation(Schema):
    """How a graph was brought to 8 bits, and how well it agrees with the unquantised graph."""

    int8_form: Int8Form | None
    range_images: int
    held_out_images: int
    error: float
    """The error against the unquantised graph, on the held-out images."""
    tolerance: float
    share: float
    """The share of the convolutions' and linear layers' operations that is in 8 bits."""
    returned: tuple[str, ...]
    """The layers that went back to higher precision to meet the tolerance."""
    allows_bf16: bool
    """Whether it met the tolerance with its other layers in BF16, so that they may run in it."""


class Graph(ExtendedSchema):
    """One exported ONNX graph: its tensors, its files and what export measured of it."""

    extensions = ("tokenizer",)
    name: GraphName
    precision: Precision
    max_batch: int = Field(ge=1)
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    onnx: StoredFile
    """The graph in standard ONNX operators."""
    fused: Annotated[dict[Form, StoredFile], Field(min_length=len(FORMS))]
    """The same graph on the same weights, with ONNX Runtime's fused operators."""
    marked: StoredFile | None = None
    """The graph before its fused operators are expanded. Quantisation starts from it."""
    weights: StoredFile
    probe: StoredFile
    error: float
    """The error against the original model, as measured at export."""
    tolerance: float
    largest_activation: float
    fp32_parts: tuple[str, ...]
    """Modules of an FP16 graph that stay in FP32 because they would overflow."""
    tflop: float
    """The arithmetic for one image, in TFLOP."""
    tflop_unguided: float | None = None
    quantisation: Quantisation | None = None
    tokenizer: StoredFile | None = None
    """For the text graph: a file of the `tokenizers` library, set to pad to the graph's length."""
    # The rest are for the encoder.
    preprocessing: Preprocessing | None = None
    head: StoredFile | None = None
    """The weights of a FEAT head, or of the linear heads in `classes`."""
    classes: dict[Literal["adapted", "pool"], tuple[str, ...]] = Field(default_factory=dict)
    temperature: float = 1.0
    usage: str | None = None
    """The encoder's preprocessing and output in words, which export shows for the user to check."""

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """Its inputs and outputs together, by name."""
        return self.inputs | self.outputs

    @property
    def kind(self) -> str:
        """The name without its variant: `upscale` for `upscale-84`."""
        return self.name.partition("-")[0]

    @property
    def int8_form(self) -> Int8Form | None:
        """The form of its INT8 quantisation, or None if it is not in INT8."""
        return self.quantisation.int8_form if self.quantisation else None

    @property
    def is_for_gpu_kernels(self) -> bool:
        """Whether it is in a form of 8 bits that a CPU can only simulate."""
        return self.precision == "fp8" or self.int8_form == "signed"

    def sizes(self, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
        """Return a run's batch size and number of guidance branches, from its inputs' shapes."""
        batch = next(shapes[name][0] for name, spec in self.inputs.items() if spec.batched)
        branches = (shapes[n][spec.batched] for n, spec in self.inputs.items() if spec.branched)
        return batch, next(branches, 2)

    @property
    def files(self) -> list[StoredFile]:
        """Every stored file that belongs to this graph."""
        optional = [file for file in (self.marked, self.head, self.tokenizer) if file]
        return [self.onnx, *self.fused.values(), self.weights, self.probe, *optional]

    @property
    def is_large(self) -> bool:
        """Whether one image fills a device. Export gives such a graph a low `max_batch`."""
        return self.max_batch <= LARGE_BATCH


class EngineRecord(Schema):
    """A built TensorRT engine: its file, and the library and GPU that it was built for."""

    file: StoredFile
    library: Literal["tensorrt_rtx", "tensorrt"]
    version: str
    gpu: str | None
    """The GPU that it was built for, or None for TensorRT-RTX's portable form."""
    cards: tuple[str, ...] = ()
    """The kinds of card that it was built for by name, such as `sm86`."""
    weights_bytes: int | None = None
    """The GPU memory for the weights, as the builder reports it."""
    activation_bytes: int | None = None
    """The GPU memory for activations at the graph's largest batch, as the builder reports it."""


class Manifest(Schema):
    """The contents of `manifest.json`: a bundle's recipe, graphs, engines and weight digests."""

    format_version: Literal[1, 2, 3, 4, 5, 6] = 6
    target: Annotated[Target, Field(pattern=r"^[a-z]{1,20}$")]
    weights: Literal["trained", "random"]
    """It is `random` if any graph is."""
    random_models: tuple[Role, ...] = ()
    """The models that were built with random weights, and not loaded."""
    random_graphs: tuple[GraphName, ...] = ()
    """The graphs whose outputs mean nothing. They run only to be timed or checked."""
    teacher_caveat: str | None = None
    """For an encoder from `distill`: the warning that went with its teacher's weights."""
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

    @property
    def has_tiny_vae(self) -> bool:
        """Whether its VAE is an `AutoencoderTiny`, which draws no noise of its own."""
        return "vae_noise" not in self.graphs["perturb"].inputs

    @model_validator(mode="after")
    def _complete(self) -> Manifest:
        missing = [name for name in graph_names(self.recipe) if name not in self.graphs]
        if self.recipe.generates and self.tables is None:
            missing.append("tables")
        if "encode" in self.graphs and self.graphs["encode"].preprocessing is None:
            missing.append("preprocessing")
        if TEXT in self.graphs and self.graphs[TEXT].tokenizer is None:
            missing.append("tokenizer")
        if missing:
            raise ValueError(f"it lacks {', '.join(missing)}")
        for file in self.files:
            if not re.fullmatch(r"(graphs|engines)/[\w-][\w./-]{0,200}", file.path, re.ASCII):
                raise ValueError(f"{file.path!r} is not the path of a graph or an engine")
        return self

    @property
    def files(self) -> list[StoredFile]:
        """Every stored file of the bundle: those of its graphs, its tables and its engines."""
        files = [file for graph in self.graphs.values() for file in graph.files]
        files += [self.tables] if self.tables else []
        return files + [engine.file for engine in self.engines.values()]


def graph_names(recipe: Recipe) -> list[str]:
    """Return the names of the graphs that images go through in a bundle of this recipe."""
    names = ["encode", *map(upscale_graph, recipe.upscaler_sides)]
    if recipe.generates:
        names += ["condition", "perturb", "denoise", "decode"]
        names += [SHALLOW] * recipe.generator.feature_reuse
    return names


def upscale_graph(side: int) -> str:
    """Return the name of the upscaler graph for square inputs of `side` pixels."""
    return f"upscale-{side}"
