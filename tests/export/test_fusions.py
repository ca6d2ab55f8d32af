"""Each form of a graph against the torch module that it was written from."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from onesdaug.engines.torch.translate import Translator
from onesdaug.export.from_torch.graphs import GraphModule
from onesdaug.export.from_torch.trace import write_onnx
from onesdaug.models.weights import seeded
from tests.support.pictures import relative


class Everything(GraphModule):
    """Each operation once as it can be fused, and once as it cannot."""

    outputs = ("norms", "attention", "activations", "doubled")

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(groups, 12, eps=0.1) for groups in (2, 3, 4, 6))
        self.doubling = nn.ConvTranspose2d(12, 3, 4, 2, 1)
        self.other = nn.ConvTranspose2d(12, 3, 2, 2)
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        with_silu, read_twice, odd, flat = self.norms
        twice = read_twice(x)
        norms = functional.silu(with_silu(x)) + twice * functional.silu(twice) + odd(x)
        attend, key, value = (
            functional.scaled_dot_product_attention,
            x[:, :, :3],
            x[:, :, 2:].tanh(),
        )
        attention = attend(x, key, value) + attend(x, value, key, scale=0.9)
        attention = attention + attend(x, x, x, x[..., :5])
        activations = functional.gelu(x) - 0.9 * functional.gelu(x, approximate="tanh")
        norms = norms + flat(x.flatten(2)).view_as(x)
        return norms, attention, activations, self.doubling(x) + self.other(x), x.flatten(1).mean(1)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    with seeded(0), torch.no_grad():
        module, x = Everything(), torch.randn(3, 12, 5, 8)
        path = tmp_path_factory.mktemp("forms") / "all.onnx"
        fused = write_onnx(module, {"x": x.numpy()}, 4, path, "all.onnx.data")
        return {"standard": path, **fused}, x, module(x)[:-1]


def operators(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    return Counter(node.op_type for node in nodes if node.domain)


@pytest.mark.parametrize("form", ["standard", "cpu"])
def test_onnx_runtime_agrees(written, form):
    paths, x, expected = written
    found = onnxruntime.InferenceSession(paths[form]).run(None, {"x": x.numpy()})
    assert max(map(relative, found, expected)) < 1e-5


@pytest.mark.parametrize("form", ["standard", "gpu"])
def test_the_torch_backend_agrees(written, form):
    paths, x, expected = written
    found = Translator(paths[form], torch.device("cpu")).function([x])(x)
    assert max(map(relative, (part.numpy() for part in found), expected)) < 1e-5


def test_each_form_has_the_operators_of_its_runtime(written):
    paths = written[0]
    assert operators(paths["standard"]) == {}
    onnx.checker.check_model(paths["standard"], full_check=True)
    both = {"MultiHeadAttention": 2, "Gelu": 1}
    assert operators(paths["cpu"]) == both | {"QuickGelu": 2}
    assert operators(paths["gpu"]) == both | {"QuickGelu": 1, "GroupNorm": 2}


def test_the_gpu_form_fits_onnx_runtimes_schemas_and_lacks_only_a_cpu_kernel(written):
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.* GroupNorm"):
        onnxruntime.InferenceSession(written[0]["gpu"], providers=["CPUExecutionProvider"])


def test_every_attention_of_the_unet_is_fused_and_no_transposes_are_left_around_it(cpu_bundle):
    path = cpu_bundle.path(cpu_bundle.manifest.graphs["denoise"].fused["cpu"])
    kinds = Counter(node.op_type for node in onnx.load(path).graph.node)
    blocks = 4  # Each attends to itself, the text and the image, and goes to tokens and back.
    weights = 1  # Of the upsampling, which ONNX Runtime transposes as it loads them.
    assert (kinds["MultiHeadAttention"], kinds["Transpose"]) == (3 * blocks, 2 * blocks + weights)
    assert kinds["Softmax"] == kinds["Cast"] == kinds["Resize"] == kinds["ConvTranspose"] == 0
