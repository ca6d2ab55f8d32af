"""The encoder in its own library, transformers or timm, run eagerly by torch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from typing_extensions import override

from onesdaug.bench.peers.common import TorchDevice, check_weights
from onesdaug.bench.timing import BenchJob, Lap, NoiseLevel, System, SystemInfo, versions
from onesdaug.bundle import Bundle
from onesdaug.errors import InputError
from onesdaug.inputs.images.resizing import fit
from onesdaug.models.encoders.networks import Encoder
from onesdaug.models.lookup import find_models


class StockEncoder(torch.nn.Module):
    """The unchanged network, from bytes of (batch, side, side, 3) to features."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        manifest = bundle.manifest
        models = find_models(manifest.recipe, random=manifest.random_models)
        check_weights(bundle, models, ["encoder"])
        encoder = models.encoder.load()
        if not isinstance(encoder, Encoder):
            raise InputError(
                "A peer needs the encoder's torch model, and this bundle's came as ONNX. Leave out "
                "--against, or export from the original model."
            )
        self.network = encoder.network
        self.library = {"transformers": "transformers", "timm": "timm"}.get(
            encoder.blueprint.kind, "torch"
        )
        self.mean, self.std = (
            torch.nn.Parameter(255 * torch.tensor(values).view(-1, 1, 1), requires_grad=False)
            for values in (encoder.pixels.mean, encoder.pixels.std)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map uint8 images of (batch, side, side, 3) to features of (batch, width)."""
        levels = images.permute(0, 3, 1, 2).to(self.mean.dtype).contiguous()
        return self.network((levels - self.mean) / self.std)


class TransformersPeer(System):
    """The original encoder, run eagerly by torch on the device that onesdaug used."""

    def __init__(self, bundle: Bundle, job: BenchJob) -> None:
        self._device, self._how = TorchDevice(job), bundle.preprocessing
        self._encoder = StockEncoder(bundle).to(self._device.place, self._device.dtype)
        library = self._encoder.library
        self.about = SystemInfo(
            backend=library,
            version=versions(library)[library],
            **self._device.about(),
            libraries=versions("torch"),
        )

    @override
    def run(self, images: Sequence[Image.Image], level: NoiseLevel, lap: Lap) -> np.ndarray:
        batch = torch.from_numpy(np.stack([fit(image, self._how) for image in images]))
        with torch.inference_mode():
            return self._encoder(batch.to(self._device.place)).float().cpu().numpy()

    @override
    def in_use(self) -> int:
        return self._device.in_use()
