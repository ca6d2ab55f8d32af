"""Generating views from Python, for use with any model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from onesdaug.api.arguments import Images, several
from onesdaug.api.loaded import LoadedBundle, chain_of
from onesdaug.api.parameters import Parameters
from onesdaug.bundle.settings import Settings
from onesdaug.errors import InputError, NumericalError, naming_arguments
from onesdaug.fewshot.vectors import view_weights
from onesdaug.inputs.images.decoding import ImageLike
from onesdaug.inputs.reader import Reader
from onesdaug.settings import ViewSettings

_AT_ONCE = 16


@dataclass(eq=False, repr=False)
class Augmenter(Parameters, ViewSettings[None]):
    """Generates views of images, for a classifier of your own.

    It takes the same kinds of image as `Classifier`.

    Args:
        bundle: What `load_bundle` returned. It must have a generator.
        bit_depth: How many bits of a 16- or 32-bit image's pixels the camera fills, from 8 to 32.
        **settings: `views`, `noise`, `seed` and the other flags of `onesdaug augment`, with
            underscores, and `original_weight`. Those that are left out are the recipe's.
    """

    bundle: LoadedBundle
    _: KW_ONLY
    bit_depth: int | None = None

    @naming_arguments()
    def augment(self, image: ImageLike) -> list[Image.Image]:
        """Generate the views of one image.

        Args:
            image: The image, of any size.

        Returns:
            One RGB Pillow image for each view, a square of the generator's size.

        Raises:
            InputError: The image cannot be read, a setting is invalid, or there is no generator.
        """
        return self._with_views([image], self._settings())[0][1:]

    @naming_arguments()
    def wrap(self, model: Callable[[list[Image.Image]], Any]) -> Callable[[Images], np.ndarray]:
        """Make a model that averages another's outputs over each image and its views.

        Args:
            model: Takes a list of RGB Pillow images, and returns a row of features or logits for
                each, as an array or a torch tensor. It is called on the caller's thread.

        Returns:
            A function from a list of images to an array of (images, ...). It raises `InputError`
            if `model` returns another number of rows, and `OnesdaugError` for NaN or infinity.

        Raises:
            InputError: A setting is invalid, or the bundle has no generator.
        """
        settings = self._settings()
        weights = view_weights(settings.views, settings.original_weight)

        def augmented(images: Images) -> np.ndarray:
            sources, means = iter(several(images)), []
            while chunk := list(islice(sources, _AT_ONCE)):
                pictures = [one for group in self._with_views(chunk, settings) for one in group]
                rows = _rows(model(pictures), len(pictures))
                by_image = rows.reshape(len(chunk), len(weights), *rows.shape[1:])
                means.append(np.average(by_image, 1, weights))
            if not means:
                raise InputError("There are no images. Give at least one.")
            return np.concatenate(means)

        return augmented

    def _settings(self) -> Settings:
        return chain_of(self.bundle).bundle.generating(**self._changes())

    @naming_arguments()
    def _with_views(self, sources: list[ImageLike], settings: Settings) -> list[list[Image.Image]]:
        with chain_of(self.bundle).locked() as chain:
            images = list(map(Reader(self.bit_depth).load, sources))
            generated = zip(images, chain.generate(images, settings), strict=True)
            return [[image, *map(Image.fromarray, views.pictures)] for image, views in generated]


def _rows(output: Any, count: int) -> np.ndarray:
    if hasattr(output, "detach"):
        output = output.detach().cpu().double()
    try:
        rows = np.asarray(output, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The model must return an array of numbers: {error}") from error
    if rows.shape[:1] != (count,):
        raise InputError(
            f"The model returned the shape {rows.shape} for {count} images. It must return a row "
            "for each."
        )
    if not np.isfinite(rows).all():
        raise NumericalError("The model returned NaN or infinity. Check it on single images.")
    return rows
