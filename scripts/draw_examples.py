"""Draw the README's picture: randomly chosen test photos, with the tutorial's answers for them.

Run it in the tutorial's folder: python scripts/draw_examples.py docs/examples.jpg
"""

from __future__ import annotations

import argparse
import random
import textwrap
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image, ImageOps

import onesdaug

ROWS, COLUMNS = 2, 5


def main() -> None:
    """Classify a seeded sample, and caption each photo with its answer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    photos = random.Random(0).sample(sorted(Path("grocery/test").rglob("*.jpg")), ROWS * COLUMNS)
    with onesdaug.load_bundle() as bundle:
        results = onesdaug.Classifier.load("classes.zip", bundle).classify(photos)
    figure = Figure(figsize=(2 * COLUMNS, 2.5 * ROWS), layout="constrained")
    for axes, photo, result in zip(
        figure.subplots(ROWS, COLUMNS).flat, photos, results, strict=True
    ):
        truth = photo.parent.name
        caption = "unknown" if result.unknown else f"{result.label} {result.confidence:.0%}"
        if wrong := result.label != truth:
            caption += f" (really {truth})"
        with Image.open(photo) as image:
            axes.imshow(ImageOps.fit(image, (200, 200)))
        axes.set_title(
            textwrap.fill(caption, 26), fontsize=9, color="firebrick" if wrong else "black"
        )
        axes.set_axis_off()
    figure.savefig(out, dpi=100, pil_kwargs={"quality": 85})


if __name__ == "__main__":
    main()
