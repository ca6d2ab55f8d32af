"""A VAE on overlapping tiles, so that its memory is that of one tile. It matches diffusers' own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from torch import Tensor

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tiling:
    """How a VAE splits a square image into overlapping tiles."""

    pixels: int = 0
    latents: int = 0
    """A tile's side in latents, as `pixels` is in pixels. At 0 the image is not split."""
    overlap: float = 0.0

    @classmethod
    def of(cls, vae: AutoencoderKL | AutoencoderTiny) -> Tiling:
        """Return the tiling that diffusers uses for this VAE, which may be no splitting at all."""
        if not vae.use_tiling:
            return cls()
        return cls(vae.tile_sample_min_size, vae.tile_latent_min_size, vae.tile_overlap_factor)

    def encode(self, network: Network, picture: Tensor) -> Tensor:
        """Run the VAE's encoder on each tile of `picture`, and blend the results."""
        return self._run(network, picture, self.pixels, self.latents)

    def decode(self, network: Network, latents: Tensor) -> Tensor:
        """Run the VAE's decoder on each tile of `latents`, and blend the results."""
        return self._run(network, latents, self.latents, self.pixels)

    def _run(self, network: Network, square: Tensor, before: int, after: int) -> Tensor:
        if not before:
            return network(square)
        starts = range(0, square.shape[2], int(before * (1 - self.overlap)))
        seam = int(after * self.overlap)
        rows: list[list[Tensor]] = []
        for top in starts:
            row: list[Tensor] = []
            for column, left in enumerate(starts):
                tile = network(square[:, :, top : top + before, left : left + before])
                tile = _faded(rows[-1][column], tile, seam, 2) if rows else tile
                row.append(_faded(row[-1], tile, seam, 3) if row else tile)
            rows.append(row)
        kept = slice(after - seam)
        return torch.cat([torch.cat([t[:, :, kept, kept] for t in row], 3) for row in rows], 2)


def _faded(earlier: Tensor, tile: Tensor, seam: int, axis: int) -> Tensor:
    """Return `tile`, with its start along `axis` faded in from the end of `earlier`."""
    length = tile.shape[axis]
    seam = min(seam, length, earlier.shape[axis])
    ramp = (torch.arange(seam) / seam).view(-1, *[1] * (3 - axis))
    ending = earlier.narrow(axis, earlier.shape[axis] - seam, seam)
    start = ending * (1 - ramp) + tile.narrow(axis, 0, seam) * ramp
    if seam == length:
        return start
    return torch.cat([start, tile.narrow(axis, seam, length - seam)], axis)
