"""Planted overflows. True half-precision arithmetic in torch is the judge."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from onesdaug.bundle import Bundle
from onesdaug.export.from_torch import fp16, graphs
from onesdaug.models.diffusion.lookup import find_diffusion
from tests.support.commands import run
from tests.support.pictures import POCKET, garment, relative, view

PLANTED = "decoder.up_blocks.1.resnets.0"


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    """The pocket's generator, but one convolution gives 50,000 times as much.

    A normalisation follows it, so in FP32 the pictures are the same.
    """
    folder = shutil.copytree(POCKET / "generator", tmp_path_factory.mktemp("overflow") / "model")
    path = folder / "vae" / "diffusion_pytorch_model.fp16.safetensors"
    state = load_file(path)
    for name in ("weight", "bias"):
        state[f"{PLANTED}.conv1.{name}"] *= 50_000
        assert state[f"{PLANTED}.conv1.{name}"].isfinite().all()
    save_file(state, path)
    return folder


@torch.no_grad()
def test_the_overflow_is_real_and_keeping_its_block_in_fp32_cures_it(overflowing, cpu_bundle):
    def decoder():
        vae = find_diffusion(str(overflowing)).vae.load()
        return graphs.Decode(vae, 32, cpu_bundle.preprocessing)

    latents = torch.tensor(cpu_bundle.arrays(cpu_bundle.manifest.graphs["decode"].probe)["latents"])
    naive, careful = decoder(), decoder()
    with fp16.watch(careful) as ranges:
        expected, _, _ = careful(latents)
    assert ranges.largest > 65504
    assert ranges.fp32_parts == (PLANTED,)

    fp16.cast(naive, ())
    assert not naive(latents)[2].isfinite().any()
    fp16.cast(careful, ranges.fp32_parts)
    picture, _, health = careful(latents)
    assert health.isfinite().all()
    assert (picture.int() - expected).abs().max() <= 3


def test_export_keeps_that_block_in_fp32_says_so_and_builds(overflowing, trt_bundle, copy_of):
    folder = copy_of(trt_bundle).folder
    options = ("--target", "trt", "--recipe", "pocket", "--bundle", folder)
    for _ in range(2):  # Also when there is nothing to build.
        said = run("export", *options, "--generator", overflowing).succeeded().err
        assert "WARNING: decode would overflow FP16" in said
        assert PLANTED in said
    bundle = Bundle.open(folder)
    model = onnx.load(bundle.path(bundle.manifest.graphs["decode"].onnx)).graph
    types = {tensor.name: tensor.data_type for tensor in model.initializer}
    assert types[f"{PLANTED}.conv1.weight"] == onnx.TensorProto.FLOAT
    assert types["decoder.conv_in.weight"] == onnx.TensorProto.FLOAT16
    assert relative(*(view(b, garment(), "cpu", noise=0.25) for b in (bundle, trt_bundle))) < 0.02


def test_the_pocket_model_needs_no_fp32(trt_bundle):
    for graph in trt_bundle.manifest.graphs.values():
        assert graph.fp32_parts == ()
        assert 1 < graph.largest_activation < 65504 / 2


def test_a_graph_can_be_kept_in_fp32_by_hand(tmp_path):
    options = (
        "--target",
        "cuda",
        "--recipe",
        "pocket",
        "--generator",
        "none",
        "--bundle",
        tmp_path,
    )
    run("export", *options, "--keep-fp32", "decode", "encode").succeeded()
    manifest = Bundle.open(tmp_path).manifest
    assert (manifest.target, manifest.graphs["encode"].precision) == ("cuda", "fp32")
    assert manifest.graphs["encode"].error < 1e-5


class Step(nn.Module):
    def __init__(self, function, child=None):
        super().__init__()
        self.function, self.child = function, child

    def forward(self, x):
        return self.function(self.child(x) if self.child else x)


def parts_of(network, x):
    graph = graphs.GraphModule()
    graph.network = network.eval()
    with torch.no_grad(), fp16.watch(graph) as ranges:
        network(x)
    return ranges.fp32_parts


STALE = torch.full((1, 1, 4, 4), 1e9)
"""Memory that an uninitialised tensor is given."""


def huge_variance():
    norm = nn.BatchNorm2d(1)
    norm.running_var.fill_(1e6)
    return norm


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (Step(lambda x: x * 2), ()),
        (Step(lambda x: (x * x * x).sqrt()), ("network.0",)),
        (Step(lambda x: x.clone().mul_(1e4).tanh()), ("network.0",)),
        (Step(lambda x: functional.scaled_dot_product_attention(x, x * 9, x)), ("network.0",)),
        (Step(lambda x: x.masked_fill(x > 0, -np.inf).exp()), ()),
        (Step(torch.tanh, Step(lambda x: x * 1e4)), ("network.0",)),
        (Step(lambda x: x * 1e4), (fp16.WHOLE_GRAPH,)),
        (huge_variance(), ("network.0",)),
        (Step(lambda x: torch.empty(x.shape, out=STALE).zero_() + x), ()),
    ],
    ids=["none", "inside", "in place", "scores", "mask", "between", "escapes", "buffer", "unset"],
)
def test_the_smallest_module_that_contains_an_overflow_is_chosen(layer, expected):
    assert parts_of(nn.Sequential(layer), torch.full((1, 1, 4, 4), 100.0)) == expected
