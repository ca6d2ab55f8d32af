"""What to build: models, sizes and the defaults of a run."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from onesdaug import limits
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError
from onesdaug.schema import ExtendedSchema, Schema, validate
from onesdaug.text import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BUILT_IN = Path(__file__).parent.parent / "recipes"
_LONGEST_LINE = 4096
"""The most characters in a line. TOML's parser takes quadratic time in the length of a key."""
_BACKSLASHES = "A backslash starts an escape in TOML, so write a path with forward slashes."
_CHECKPOINTS = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")
_PATHS = ("model", "config", "weights", "image_encoder", "small_network")
NONE = "none"
"""The model name that leaves a part out."""
PAPER_RECIPES = ("paper", "fast", "turbo")
"""The built-in recipes that run the paper's chain, with or without its shortcuts."""

Role = Literal["encoder", "generator", "adapter", "vae", "lora", "upscaler"]
"""What a model is for. Each is the name of a recipe's section, and of an option of `export`."""
ModelName = Annotated[str, Field(min_length=1)]
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Fit = Literal["crop", "squash", "pad"]
"""How an image is made square: by a centre crop, by stretching it, or by adding grey borders."""
# A mean and a standard deviation, for pixels from 0 to 1. The upper limits catch figures meant for
# pixels up to 255.
_Level = Annotated[float, Field(ge=0, le=1)]
_Spread = Annotated[float, Field(gt=0, le=1)]


class EncoderRecipe(ExtendedSchema):
    """The model that turns images into features, and any changes to its preprocessing."""

    extensions = ("fit", "text_tower", "small_network")
    model: ModelName
    text_tower: bool = False
    """Whether to export the text tower of CLIP or SigLIP too, so that class names can be used."""
    small_network: ModelName | None = None
    """The MobileNet that tells `watch` when the encoder need not run, or `none`."""
    # Each of these is the model's own unless it is given.
    resize: int | None = Field(default=None, ge=16, le=4096)
    crop: int | None = Field(default=None, ge=16, le=4096)
    filter: Filter | None = None
    mean: tuple[_Level, _Level, _Level] | None = None
    std: tuple[_Spread, _Spread, _Spread] | None = None
    output: str | None = None
    fit: Fit | None = None
    """It applies to the generator too. Export fills it in, and a bundle that lacks it crops."""

    def with_default_fit(self) -> EncoderRecipe:
        """Return a copy that squashes images, unless a crop is asked for or is a checkpoint's."""
        if self.fit or self.resize or Path(self.model).suffix.lower() in _CHECKPOINTS:
            return self
        return self.model_copy(update={"fit": "squash"})

    @property
    def of_images(self) -> dict[str, Any]:
        """The fields that, with the model's weights, decide an image's features."""
        return self.model_dump(exclude={"model", "text_tower", "small_network"})


class GeneratorRecipe(ExtendedSchema):
    """The diffusion model that generates views, with its image size, prompts and graph options."""

    extensions = ("config",)
    model: ModelName
    # A multiple of 16 also keeps each image of a batch on the 256-byte boundary TensorRT needs.
    size: int = Field(ge=16, le=1024, multiple_of=16)
    prompt: str
    negative_prompt: str
    attention: Literal["decoupled", "joint"]
    upsampling: Literal["transposed", "plain"]
    feature_reuse: bool = False
    tiled_vae: bool = False
    config: ModelName | None = None
    """For a single-file checkpoint: the diffusers folder or hub id that has its configs."""


class VaeRecipe(Schema):
    """An optional replacement for the generator's VAE."""

    model: ModelName = NONE
    """An `AutoencoderKL` or a tiny VAE, in the place of the generator's own."""


class LoraRecipe(Schema):
    """An optional LoRA to merge into the generator's UNet."""

    model: ModelName = NONE
    weights: str = "pytorch_lora_weights.safetensors"
    scale: float = Field(default=1.0, ge=0, le=10)


class AdapterRecipe(Schema):
    """The IP-Adapter that conditions the generator on the original image."""

    model: ModelName
    weights: str
    image_encoder: str
    """A folder inside `model`, or an absolute path."""


class UpscalerRecipe(Schema):
    """The super-resolution model for small images, and the input sides to export it for."""

    model: ModelName
    weights: str
    sizes: tuple[Annotated[int, Field(ge=4)], ...] = Field(min_length=1)


class Recipe(Schema):
    """The models to export into a bundle, and the default settings for running it."""

    version: Literal[1]
    name: str
    encoder: EncoderRecipe
    generator: GeneratorRecipe
    adapter: AdapterRecipe
    upscaler: UpscalerRecipe
    vae: VaeRecipe = VaeRecipe()
    lora: LoraRecipe = LoraRecipe()
    defaults: Settings

    @property
    def generates(self) -> bool:
        """Whether it has a generator, and so can make views."""
        return self.generator.model != NONE

    @property
    def is_large(self) -> bool:
        """Whether it generates pictures so large that one fills a device."""
        return self.generates and self.generator.size > 128

    @property
    def title(self) -> str:
        """Its name, unless that stands for a generator which it does not have."""
        misleading = self.name in PAPER_RECIPES and not self.generates
        return "encoder" if misleading else self.name

    @property
    def view_fit(self) -> Fit:
        """How an image is made square before views are made of it."""
        return self.encoder.fit or "crop"

    @property
    def view_fit_key(self) -> list[Fit]:
        """`view_fit` as a part of a hash. A crop adds nothing, so keys stored before it hold."""
        return [] if self.view_fit == "crop" else [self.view_fit]

    @property
    def small_side(self) -> int:
        """The largest short side at which an image goes through the upscaler."""
        return self.generator.size // 4

    @property
    def upscaler_sides(self) -> list[int]:
        """The input side of each upscaler graph."""
        if not self.generates or self.upscaler.model == NONE:
            return []
        return sorted({min(side, self.small_side) for side in self.upscaler.sizes})

    @property
    def models(self) -> dict[Role, str]:
        """The hub id, path or URL of each model that it uses."""
        used: list[Role] = ["encoder"]
        used += ["generator", "adapter", "vae", "lora"] if self.generates else []
        used += ["upscaler"] if self.upscaler_sides else []
        return {role: spec for role in used if (spec := getattr(self, role).model) != NONE}

    def with_paths(self, change: Callable[[str], str]) -> Recipe:
        """Return a copy with `change` applied to each field that may be a path."""
        sections = {}
        for role in get_args(Role):
            section = getattr(self, role)
            given = {name: getattr(section, name, None) for name in _PATHS}
            changed = {
                name: new for name, old in given.items() if old and (new := change(old)) != old
            }
            sections[role] = section.model_copy(update=changed)
        return self.model_copy(update=sections)

    def replace(self, **sections: Mapping[str, object]) -> Recipe:
        """Return a validated copy with some fields of some sections changed. None is no change."""
        given = {
            section: {name: value for name, value in fields.items() if value is not None}
            for section, fields in sections.items()
        }
        return validate(
            Recipe, _merge(self.model_dump(exclude_unset=True), given), "Invalid option"
        )


def load_recipe(name: str | Path) -> Recipe:
    """Load a built-in recipe by name, or a TOML file that `extends` a built-in one."""
    built_in = _built_in_paths()
    if name in built_in:
        return validate(Recipe, _built_in(str(name)), f"Recipe {name}")
    path = Path(name)
    if not path.is_file():
        raise InputError(
            f"There is no recipe {str(name)!r}. Give {', '.join(built_in)} or a TOML file's path."
        )
    fields = _read(path)
    if not fields:
        raise InputError(f"The recipe {path} is empty. Fill it in, or use --recipe paper.")
    base = fields.pop("extends", "paper")
    if not isinstance(base, str) or base not in built_in:
        raise InputError(f"{path}: extends must be one of {', '.join(built_in)} (got {base!r})")
    if fields.get("version", 1) != 1:
        raise InputError(
            f"{path} has version {fields['version']!r}, but this onesdaug reads version 1. "
            "Correct the file or upgrade onesdaug."
        )
    if isinstance(defaults := fields.get("defaults"), dict) and "temperature" in defaults:
        defaults.setdefault("calibrate", False)  # A fitted confidence would undo it.
    return validate(Recipe, _merge(_built_in(base) | {"name": path.stem}, fields), str(path))


def models_named_in(name: str) -> set[Role]:
    """Return the roles whose models a user's recipe file names. A built-in recipe has none."""
    if name in _built_in_paths():
        return set()
    fields = _read(Path(name))
    return {role for role in get_args(Role) if "model" in fields.get(role, {})}


def _built_in_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}


def _built_in(name: str) -> dict[str, Any]:
    fields = _read(BUILT_IN / f"{name}.toml")
    return _merge(_built_in(fields.pop("extends")), fields) if "extends" in fields else fields


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, "Check --recipe.", limits.RECIPE_BYTES)
    try:
        if any(len(line) > _LONGEST_LINE for line in text.split("\n")):
            raise ValueError(f"a line has over {_LONGEST_LINE:,} characters")
        fields = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        remedy = _BACKSLASHES if "\\" in text else "Correct it."
        raise InputError(f"The recipe {path} is not valid TOML: {error}. {remedy}") from error
    for section in fields.values():
        for name in _PATHS if isinstance(section, dict) else ():
            model = section.get(name)
            if isinstance(model, str) and re.search(r"[\b\t\n\f\r]", model):
                raise InputError(f"In the recipe {path}, {name} reads as {model!r}. {_BACKSLASHES}")
            may_be_beside = name in ("model", "config", "small_network")
            if may_be_beside and isinstance(model, str) and model not in ("", NONE):
                beside = os.path.join(path.parent, os.path.expanduser(model))
                if model.startswith(".") or os.path.exists(beside):
                    section[name] = os.path.abspath(beside)
    return fields


def _merge(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = base[name] | value if nested else value
        if nested and isinstance(value.get("model"), str):
            merged[name] |= _companions(name, base[name], value["model"]) | value
    return merged


def _companions(section: str, before: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Return the fields that follow from giving a section another model.

    A single file that replaces a local folder keeps what it lacks from that folder: a generator
    its configs, and an adapter its image encoder, unless one lies beside the file.
    """
    file, folder = (os.path.expanduser(spec) for spec in (model, before["model"]))
    single = os.path.isfile(file) or model.startswith(("https://", "http://"))
    inherits = single and os.path.isdir(folder)
    if section == "generator" and "config" in before and not single:
        return {"config": None}
    if section == "generator" and inherits:
        return {"config": os.path.abspath(folder)}
    if section == "adapter" and inherits:
        kept = os.path.abspath(os.path.join(folder, before["image_encoder"]))
        if not os.path.isdir(os.path.join(os.path.dirname(file), os.path.basename(kept))):
            return {"image_encoder": kept}
    return {}
