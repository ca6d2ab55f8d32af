"""Checkpoints with the names and shapes that FEAT, RFS and SKD write, and seeded weights."""

import zlib
from itertools import pairwise

import numpy as np
import torch

from tests.support.pictures import garment, photo


def _draw(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def _layer(name, *shape, bias=False):
    weights = {f"{name}.weight": _draw(name, *shape) / np.prod(shape[1:]) ** 0.5}
    return weights | ({f"{name}.bias": 0.1 * _draw(name + "b", shape[0])} if bias else {})


def _norm(name, width, *, batch=True):
    means = {"weight": 1, "bias": 0} | ({"running_mean": 0, "running_var": 1} if batch else {})
    state = {f"{name}.{k}": mean + 0.1 * _draw(name + k, width) for k, mean in means.items()}
    return state | ({f"{name}.num_batches_tracked": np.array(7)} if batch else {})


def convnet():
    state = {}
    for i, width in enumerate([3, 64, 64, 64]):
        state |= _layer(f"{i}.0", 64, width, 3, 3, bias=True) | _norm(f"{i}.1", 64)
    return state


def resnet12():
    state = {}
    for i, (before, after) in enumerate(pairwise([3, 64, 160, 320, 640]), 1):
        block = f"layer{i}.0"
        for j, width in enumerate([before, after, after], 1):
            state |= _layer(f"{block}.conv{j}", after, width, 3, 3) | _norm(f"{block}.bn{j}", after)
        state |= _layer(f"{block}.downsample.0", after, before, 1, 1)
        state |= _norm(f"{block}.downsample.1", after)
    return state


def feat_head(width):
    state = _layer("slf_attn.fc", width, width, bias=True)
    for name in ("w_qs", "w_ks", "w_vs"):
        state |= _layer(f"slf_attn.{name}", width, width)
    return state | _norm("slf_attn.layer_norm", width, batch=False)


def classifier(name, classes, width):
    return _layer(name, classes, width, bias=True)


def tensors(state, prefix="", **more):
    named = {prefix + name: value for name, value in state.items()} | more
    return {
        name: torch.tensor(value).float() if value.ndim else torch.tensor(value)
        for name, value in named.items()
    }


def feat_model(arch):
    """What FEAT's meta-training saves."""
    if arch == "convnet":
        return {"params": tensors(convnet(), "encoder.encoder.", **feat_head(64))}
    return {"params": tensors(resnet12(), "encoder.", **feat_head(640))}


def episode_images():
    """Three classes, in turn: two shots of each, and then one query of each."""
    kinds = [lambda i: photo((84 + 17 * i, 100)), garment_of("coat"), garment_of("sneaker")]
    return [kind(i) for i in range(3) for kind in kinds]


def garment_of(name):
    return lambda i: garment(name, i, (84, 84))
