"""The generator alone, for a model that onesdaug never sees the inside of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from onesdaug.api.loaded import Images, LoadedBundle, loaded, several
from onesdaug.api.parameters import Parameters
from onesdaug.errors import InputError, NumericalError
from onesdaug.recipe import Settings
from onesdaug.runtime.decoding import ImageLike, as_image
from onesdaug.runtime.heads import view_weights

_AT_ONCE = 16


@dataclass(eq=False, repr=False)
class Augmenter(Parameters):
    """Generates views of images. Settings that are left out are the recipe's."""

    bundle: LoadedBundle

    def augment(self, image: ImageLike) -> list[Image.Image]:
        """The views of one image, as squares of the generator's size."""
        return self._with_views([image], self._settings())[0][1:]

    def wrap(self, model: Callable[[list[Image.Image]], Any]) -> Callable[[Images], np.ndarray]:
        """A model that gives, for each image, the weighted mean over it and its views.

        `model` takes a list of RGB Pillow images, and returns a row of features or logits for each,
        as an array or a torch tensor. It is called on the caller's thread.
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
        return loaded(self.bundle)._chain.bundle.generating(**self._changes())

    def _with_views(self, sources: list[ImageLike], settings: Settings) -> list[list[Image.Image]]:
        with self.bundle._turn() as chain:
            images = [as_image(source) for source in sources]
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
