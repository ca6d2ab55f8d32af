"""Running a bundle's graphs in torch's half precision, which ONNX Runtime's CPU provider is not."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onesdaug.engines.ort import CpuBackend
from onesdaug.export import graphs
from onesdaug.export.precision import narrow
from onesdaug.models.lookup import find_models
from onesdaug.progress import SILENT


class WideSums(TorchFunctionMode):
    """Products of halves are summed in FP32 and rounded to half, as on tensor cores.

    torch's own half convolution on a CPU is a hundred times slower.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        products = (functional.conv2d, functional.linear, functional.scaled_dot_product_attention)
        if func in products and args[0].dtype == torch.float16:
            wide = [a.float() if isinstance(a, torch.Tensor) else a for a in args]
            return func(*wide, **kwargs or {}).half()
        return func(*args, **kwargs or {})


def _module(bundle, name):
    recipe = bundle.manifest.recipe
    models, size = find_models(recipe, SILENT), recipe.generator.size
    diffusion, conditioner = models.generator.diffusion, models.generator.conditioner
    if name == "encode":
        return graphs.Encode(models.encoder.load())
    if name == "condition":
        clip, adapter = conditioner.image_encoder.load(), conditioner.adapter.load()
        return graphs.Condition(clip, clip.config.image_size, adapter, size, torch.float16)
    if name == "perturb":
        return graphs.Perturb(diffusion.vae.load(), size)
    if name == "decode":
        return graphs.Decode(diffusion.vae.load(), size, bundle.preprocessing)
    if name == "denoise":
        module = graphs.Denoise(diffusion.unet.load())
        module.use_tables(joint=recipe.generator.attention == "joint")
        return module
    side, upscaler = int(name.partition("-")[2]), models.generator.upscaler.load()
    return graphs.Upscale(upscaler.model, side * upscaler.scale, size)


@contextmanager
def in_half_precision(bundle):
    """Inside the block, the CPU backend runs torch modules and checks them against the probes."""

    def load(_backend, graph):
        module = _module(bundle, graph.name)
        narrow(module, graph.fp32_parts)

        def launch(buffers):
            with torch.no_grad(), WideSums():
                results = module(*(torch.tensor(buffers[n].as_array()) for n in graph.inputs))
            for name, result in zip(graph.outputs, results, strict=True):
                buffers[name].as_array()[...] = result.numpy()

        return launch

    with patch.multiple(CpuBackend, load=load, name="torch-half", needs_probe=True):
        yield
