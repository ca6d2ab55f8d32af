#!/usr/bin/env python
"""Compare a bundle's views at noise 0 with those of diffusers and spandrel, by their PSNR.

    python benchmarks/compare_views.py PHOTO... --bundles fp32 int8 --picture views.jpg
    python benchmarks/compare_views.py PHOTO... --export 512 --upscaler FILE --samples DIR

The second form first exports the VAE and the upscaler in every precision at that size, and builds
their TensorRT engines. It gives them a miniature UNet, which noise 0 never loads. Without a GPU,
the `torch` backend runs the FP16 graphs in half precision, and `cpu` simulates TensorRT's INT8.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Precision
from onesdaug.bundle.recipe import Recipe, load_recipe
from onesdaug.export.job import export_bundle
from onesdaug.inputs.images.decoding import load_image
from onesdaug.inputs.images.resizing import source_of, square
from onesdaug.models.diffusion.architectures import FULL_SIZE, POCKET
from onesdaug.models.diffusion.lookup import find_upscaler
from onesdaug.models.diffusion.vaes import OtherVae
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.draws import draw_view

EXPORTS: tuple[tuple[str, Precision, str], ...] = (
    ("openvino", "fp32", "openvino"),
    ("openvino", "int8", "openvino"),
    ("trt", "fp16", "torch"),
    ("trt", "int8", "cpu"),
)
"""Each target and precision, with the backend that runs it here."""


def _planes(picture: np.ndarray | Image.Image) -> torch.Tensor:
    return torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 255


def _picture(planes: torch.Tensor) -> np.ndarray:
    return (planes[0].clamp(0, 1) * 255).round().permute(1, 2, 0).byte().numpy()


@torch.no_grad()
def reference_views(recipe: Recipe, photos: Sequence[Image.Image]) -> Iterator[np.ndarray]:
    """Yield each photo's first view from the original models in FP32, with our warp and noise."""
    vae = OtherVae(recipe.vae.model, FULL_SIZE.vae_config).find(None).load()
    upscaler, size = find_upscaler(recipe.upscaler).load(), recipe.generator.size
    for photo in photos:
        source = source_of(photo, recipe)
        picture = source.pixels
        if len(picture) != size:
            enlarged = Image.fromarray(_picture(upscaler(_planes(picture))))
            picture = np.asarray(enlarged.resize((size, size), Image.Resampling.BICUBIC))
        draw = draw_view(0, source.identity, 0, (4, size // 8, size // 8), shape_tweak=True)
        grid = functional.affine_grid(torch.eye(2, 3)[None], [1, 3, size, size], False)
        grid = functional.pad(grid, (0, 1), value=1) @ torch.tensor(draw.warp).T
        warped = functional.grid_sample(
            _planes(picture), grid[..., :2] / grid[..., 2:], "bilinear", "reflection", False
        )
        posterior = vae.encode(warped * 2 - 1).latent_dist
        latents = posterior.mean + posterior.std * torch.tensor(draw.vae_noise)
        yield _picture(vae.decode(latents).sample / 2 + 0.5)


def exports(given: argparse.Namespace) -> Iterator[tuple[Bundle, str | None]]:
    """Yield a bundle in each precision, with its backend. Each replaces the one before it."""
    recipe = load_recipe("paper").replace(
        generator={"size": given.export},
        vae={"model": given.vae},
        upscaler={"model": given.upscaler, "sizes": [84]},
    )
    miniature = replace(POCKET, vae_config=FULL_SIZE.vae_config)
    with (
        TemporaryDirectory() as folder,
        patch("onesdaug.models.diffusion.lookup.FULL_SIZE", miniature),
    ):
        for target, precision, backend in (one for one in EXPORTS if one[0] in given.targets):
            bundle = export_bundle(
                recipe,
                target,
                Path(folder),
                precision=precision,
                samples=given.samples if precision == "int8" else None,
                random=["encoder", "generator", "adapter"],
            )
            yield bundle, backend


def psnr(found: np.ndarray, expected: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio of two pictures of bytes, in decibels."""
    error = np.mean((found.astype(float) - expected) ** 2)
    return float(10 * np.log10(255**2 / error)) if error else np.inf


def main() -> None:
    """Print each bundle's PSNR on each photo, and draw the photos above their views."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photos", type=Path, nargs="+")
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--bundles", type=Path, nargs="+", help="exported with the same models")
    which.add_argument("--export", type=int, metavar="SIZE")
    parser.add_argument("--targets", nargs="+", default=["openvino", "trt"], help="to export for")
    parser.add_argument("--vae", default="stabilityai/sd-vae-ft-mse")
    parser.add_argument("--upscaler")
    parser.add_argument("--samples", type=Path)
    parser.add_argument("--picture", type=Path, help="a row of photos, and one for each bundle")
    given = parser.parse_args()
    photos, expected = [load_image(path) for path in given.photos], list[np.ndarray]()
    rows = []
    opened = exports(given) if given.export else ((Bundle.open(b), None) for b in given.bundles)
    for bundle, backend in opened:
        recipe = bundle.manifest.recipe
        if not expected:
            expected = list(reference_views(recipe, photos))
            rows.append([square(photo, recipe.generator.size) for photo in photos])
        with Chain(bundle, backend) as chain:
            made = chain.generate(photos, bundle.settings(noise=0, views=1, seed=0))
            rows.append([one.pictures[0] for one in made])
            ran = chain.run_info.precisions["decode"], chain.run_info.backend
        figures = " ".join(f"{value:.1f}" for value in map(psnr, rows[-1], expected))
        print(f"{bundle.manifest.target} in {ran[0]}, on {ran[1]}: {figures} dB", flush=True)
    if given.picture:
        Image.fromarray(np.vstack([np.hstack(row) for row in rows])).save(given.picture, quality=90)


if __name__ == "__main__":
    main()
