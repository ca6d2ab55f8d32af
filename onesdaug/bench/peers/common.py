"""What every peer that runs on torch needs: the bundle's own weights, and onesdaug's device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import psutil
import torch

from onesdaug.bench.timing import BenchJob
from onesdaug.bundle import Bundle
from onesdaug.engines.host import describe_cpu
from onesdaug.errors import BackendError, InputError

if TYPE_CHECKING:  # Optimum's environment cannot import the models.
    from onesdaug.models.lookup import Models


def check_weights(bundle: Bundle, models: Models, names: Sequence[str]) -> None:
    """Raise `InputError` unless the named models are those that the bundle was exported from."""
    digests = models.digests()
    changed = [name for name in names if digests[name] != bundle.manifest.weight_digests.get(name)]
    if changed:
        raise InputError(
            f"A peer needs the weights that the bundle was exported from, and these differ: "
            f"{', '.join(changed)}. Export the bundle again."
        )


class TorchDevice:
    """Where a peer runs: in FP16 on the GPU if onesdaug ran there, and else in FP32 on the CPU."""

    def __init__(self, job: BenchJob) -> None:
        if job.on_gpu and not torch.cuda.is_available():
            raise BackendError(
                f"torch {torch.__version__} cannot use the GPU that onesdaug ran on. Install a "
                "build of torch for this driver's CUDA."
            )
        self._on_gpu = bool(job.on_gpu)
        self._free_at_start = torch.cuda.mem_get_info()[0] if job.on_gpu else 0
        self.place = torch.device("cuda" if job.on_gpu else "cpu")
        self.dtype = torch.float16 if job.on_gpu else torch.float32

    def about(self) -> dict[str, Any]:
        """Return the device, `on_gpu` and precision fields of a `SystemInfo`."""
        return {
            "device": torch.cuda.get_device_name() if self._on_gpu else describe_cpu(),
            "on_gpu": self._on_gpu,
            "precision": "fp16" if self._on_gpu else "fp32",
        }

    def in_use(self) -> int:
        """Return the bytes of GPU memory taken since the start, or the process's RSS on the CPU."""
        if self._on_gpu:
            return self._free_at_start - torch.cuda.mem_get_info()[0]
        return int(psutil.Process().memory_info().rss)
