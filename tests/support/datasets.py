"""Small labelled sets of images."""

import numpy as np
from PIL import Image

from tests.support.pictures import garment

GARMENTS = ["ankle-boot", "coat", "dress", "shirt", "sneaker"]


def write_garments(folder, count):
    for name in GARMENTS:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            garment(name, index).save(folder / name / f"{index:02}.png")
    return folder


def write_samples(folder):
    """Twenty garments to take quantisation ranges from. Mirrored, so that no test has them too."""
    for path in write_garments(folder, 4).rglob("*.png"):
        with Image.open(path) as image:
            image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    return folder


def write_stripes(folder, classes, count):
    """A class is a direction of stripes, under a random colour that says nothing of it."""
    random, (y, x) = np.random.default_rng(0), np.mgrid[:84, :84]
    for label in classes:
        (folder / f"c{label}").mkdir(parents=True)
        across = np.cos(label * np.pi / 16) * x + np.sin(label * np.pi / 16) * y
        for index in range(count):
            stripes = 70 * np.sin(across + random.uniform(0, 7))[..., None]
            picture = (random.uniform(75, 180, 3) + stripes).astype(np.uint8)
            Image.fromarray(picture).save(folder / f"c{label}" / f"{index}.png")
    return folder
