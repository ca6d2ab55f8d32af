"""Support images and queries as an encoder takes them, with the generator's views if wanted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.settings import Settings
from onesdaug.inputs.images import fit
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.runtime.chain import Chain


@dataclass(frozen=True)
class LoadedGenerator:
    """A loaded chain, and the settings with which it generates views."""

    chain: Chain
    settings: Settings


def pictures_of(
    paths: Sequence[Path],
    sizing: Preprocessing,
    generator: LoadedGenerator | None = None,
    reader: Reader = DEFAULT_READER,
) -> np.ndarray:
    """Load images and any generated views, as (images, 1 + views, side, side, 3) bytes."""
    rows = [[fit(reader.load(path), sizing)] for path in paths]
    if generator:
        images = (reader.load(path) for path in paths)
        generated = generator.chain.generate(images, generator.settings)
        for row, views in zip(rows, generated, strict=True):
            row += [fit(Image.fromarray(picture), sizing) for picture in views.pictures]
    return np.array(rows)
