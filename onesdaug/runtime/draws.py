"""All that is random about a view: its shape tweak and its noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

ROTATION_DEGREES = 20.0
SCALES = (0.8, 1.2)
SHIFT = 0.025
CORNER_JITTER = 0.12
"""The most that a corner moves along each axis. This and `SHIFT` are fractions of the side."""

CORNERS = np.array([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])


@dataclass(frozen=True)
class RandomDraw:
    """The random warp and Gaussian noise for one view of one image."""

    warp: np.ndarray
    """A 3 x 3 homography from (x, y, 1) in the view to the image. Both span -1 to 1."""
    vae_noise: np.ndarray
    noise: np.ndarray
    step_noises: np.ndarray
    """The noise for a sampler that adds some between its steps."""


def draw_view(
    seed: int,
    identity: int,
    view: int,
    latent_shape: tuple[int, ...],
    steps: int = 0,
    *,
    shape_tweak: bool,
) -> RandomDraw:
    """Draw the warp and the noise for one view of the image whose pixels hash to `identity`.

    The same image, seed and view give the same draw, in any batch and under any name.
    """
    random = np.random.default_rng([identity, view, seed])
    warp = random_warp(random)  # Drawn even if unused, so that the noise stays the same.
    noises = random.standard_normal((2 + steps, *latent_shape), dtype=np.float32)
    warp = (warp if shape_tweak else np.eye(3)).astype(np.float32)
    return RandomDraw(warp, noises[0], noises[1], noises[2:])


def random_warp(random: np.random.Generator) -> np.ndarray:
    """Flip, scale, rotate and shift the image's corners, jitter each, and fit one homography."""
    flip = -1.0 if random.random() < 0.5 else 1.0
    scale = random.uniform(*SCALES, 2) * (flip, 1.0)
    angle = np.radians(random.uniform(-ROTATION_DEGREES, ROTATION_DEGREES))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    shift = 2 * random.uniform(-SHIFT, SHIFT, 2)
    jitter = 2 * random.uniform(-CORNER_JITTER, CORNER_JITTER, (4, 2))
    return _homography(CORNERS * scale @ rotation.T + shift + jitter, CORNERS)


def _homography(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    equations = []
    for (x, y), (u, v) in zip(source.tolist(), target.tolist(), strict=True):
        equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    return np.array([*np.linalg.solve(equations, target.ravel()), 1.0]).reshape(3, 3)
