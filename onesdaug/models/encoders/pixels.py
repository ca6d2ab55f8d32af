"""How an encoder wants its pixels: read from its own library, or given in the recipe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import fit
from onesdaug.inputs.samples import photos
from onesdaug.models.sources import ModelSource
from onesdaug.schema import validate

PROCESSOR, _COMBINED = "preprocessor_config.json", "processor_config.json"
_TEST_COLOUR = (200, 120, 40)


@dataclass(frozen=True)
class PixelFormat:
    """The resize, crop and normalisation that an encoder expects of its input."""

    preprocessing: Preprocessing
    mean: Sequence[float]
    std: Sequence[float]
    """Like `mean`, for each channel of pixels in [0, 1]."""
    own_transform: Callable[[Image.Image], ArrayLike] | None = None
    """The preprocessing of the model's own library, which export checks ours against."""

    def __str__(self) -> str:
        mean, std = (" ".join(f"{v:.4g}" for v in values) for values in (self.mean, self.std))
        return f"{self.preprocessing}, mean {mean}, std {std}"

    def check(self, samples: Sequence[Image.Image]) -> None:
        """Raise `InputError` if the model's own library preprocesses these images differently."""
        for sample in samples if self.own_transform else ():
            theirs = self.own_levels(sample)
            ours = fit(sample, self.preprocessing).transpose(2, 0, 1)
            if theirs.shape != ours.shape or np.abs(theirs - ours).mean() > 0.5:
                raise _beyond_a_bundle("it resizes or crops in another way")

    def own_levels(self, image: Image.Image) -> np.ndarray:
        """Run the library's preprocessing and undo the normalisation, giving levels up to 255."""
        assert self.own_transform is not None
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        return 255 * (np.asarray(self.own_transform(image)) * std + mean)


def _beyond_a_bundle(cause: str) -> InputError:
    return InputError(
        "This encoder's preprocessing is more than a resize, a centre crop and a normalisation, "
        f"which is all that a bundle can carry: {cause}. Give another --encoder."
    )


def _check_kept(own: PixelFormat, recipe: EncoderRecipe) -> None:
    """Check each part of the library's preprocessing that the recipe does not wholly replace."""
    if own.own_transform is None:
        return
    flat = own.own_levels(Image.new("RGB", (own.preprocessing.resize,) * 2, _TEST_COLOUR))
    if flat.ndim != 3 or len(flat) != 3:
        raise _beyond_a_bundle("it does not give one picture of three channels")
    colour = flat[:, flat.shape[1] // 2, flat.shape[2] // 2]
    scaled = bool(np.abs(colour - _TEST_COLOUR).max() > 0.5)
    if colour[0] < colour[2]:
        raise _beyond_a_bundle("it turns RGB into BGR")
    if scaled and not (recipe.mean and recipe.std):
        raise _beyond_a_bundle("it scales the levels in another way")
    if not scaled and not (recipe.resize and recipe.crop):
        own.check([load_image(path) for path in photos()])


def overridden(own: PixelFormat, recipe: EncoderRecipe) -> PixelFormat:
    """Return a model's own pixel format with the recipe's overrides applied.

    The model's own format is checked first, since an override would hide a step that we lack.
    A new crop with no new resize keeps the whole short side.
    """
    _check_kept(own, recipe)
    if not any((recipe.resize, recipe.crop, recipe.filter, recipe.mean, recipe.std, recipe.fit)):
        return own
    before = own.preprocessing
    crop = recipe.crop or before.crop
    resize = recipe.resize or (before.resize if crop == before.crop else crop)
    if resize < crop:
        raise InputError(f"A crop of {crop} does not fit --resize {resize}. Give a smaller --crop.")
    if recipe.fit in ("squash", "pad") and recipe.resize not in (None, crop):
        raise InputError(
            f"--fit {recipe.fit} keeps the whole image, and --resize {resize} would cut its edges "
            f"off with a crop of {crop}. Give the side with --crop alone, or add --fit crop."
        )
    changes = {"resize": resize, "crop": crop, "filter": recipe.filter or before.filter}
    after = before.model_copy(update=changes)
    after = after.fitted(recipe.fit) if recipe.fit else after
    return PixelFormat(after, recipe.mean or own.mean, recipe.std or own.std)


def stated_pixels(recipe: EncoderRecipe, side: int | None = None) -> PixelFormat:
    """Return the pixel format of a model that records none, which the recipe must then state.

    Weights do not say how their input was normalised, and a wrong guess would go unnoticed.
    """
    side = side or recipe.crop
    if not (recipe.mean and recipe.std and side):
        raise InputError(
            f"The encoder {recipe.model} has no {PROCESSOR} beside it, so its preprocessing is "
            f"unknown. Give {'' if side else '--crop, '}--mean and --std, for pixels from 0 to 1. "
            "ImageNet's are: --mean 0.485 0.456 0.406 --std 0.229 0.224 0.225"
        )
    sizing = Preprocessing(resize=side, crop=side, filter="bilinear", odd_margin="round")
    return PixelFormat(sizing, recipe.mean, recipe.std)


def find_processor(source: ModelSource) -> Path | None:
    """Return the file from which transformers reads the image processor, or None if it has none."""
    alone, combined = source.first(PROCESSOR), source.first(_COMBINED)
    nested = source.read_json(combined).get("image_processor") if combined else None
    return combined if nested and (not alone or nested != source.read_json(alone)) else alone


def processor_geometry(settings: dict[str, Any]) -> Preprocessing:
    """Return the resize and crop that the settings of a transformers image processor describe."""
    size = settings["size"]
    resize = crop = size.get("shortest_edge") or size["height"]
    squash = not size.get("shortest_edge")
    if settings.get("crop_pct") and not squash:  # ConvNeXt's processor, which ResNet shares.
        squash = crop >= 384
        resize = crop if squash else int(crop / settings["crop_pct"])
    elif settings.get("do_center_crop"):
        crop = settings["crop_size"]["height"]
    geometry = {
        "resize": resize,
        "crop": crop,
        "squash": squash,
        "filter": Image.Resampling(settings["resample"]).name.lower(),
    }
    return validate(Preprocessing, geometry, "The encoder's preprocessing")
