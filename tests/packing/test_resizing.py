"""The resize in a packed model, with Pillow's as the oracle."""

from typing import get_args

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from PIL import Image, ImageOps

from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.onnx_nodes import NodeWriter
from onesdaug.bundle.recipe import Filter
from onesdaug.inputs.images.resizing import fit
from onesdaug.packing.resizing import write_resize
from tests.support.pictures import photo


def resizer(how):
    image = ir.val("image", ir.DataType.UINT8, ir.Shape(["batch", "height", "width", 3]))
    graph = ir.Graph([image], [], nodes=[], opset_imports={"": 18}, name="resize")
    picture = write_resize(NodeWriter(graph), image, how)
    picture.dtype = ir.DataType.UINT8
    graph.outputs.append(picture)
    session = ort.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    return lambda image: session.run(None, {"image": np.asarray(image)[None]})[0][0].astype(int)


@pytest.mark.parametrize("name", get_args(Filter))
@pytest.mark.parametrize("size", [(451, 301), (13, 19), (32, 32), (1, 1)])
def test_each_filter_is_pillows_to_a_grey_level(name, size):
    found = resizer(Preprocessing(resize=32, crop=32, squash=True, filter=name))(photo(size))
    expected = photo(size).resize((32, 32), Image.Resampling[name.upper()])
    assert np.abs(found - np.asarray(expected)).max() <= 1


def test_padding_is_pillows():
    found = resizer(Preprocessing(resize=32, crop=32, pad=True))(photo((90, 47)))
    expected = ImageOps.pad(photo((90, 47)), (32, 32), color=(128, 128, 128))
    assert np.abs(found - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    "how",
    [
        Preprocessing(resize=37, crop=32),
        Preprocessing(resize=37, crop=32, odd_margin="round", filter="bilinear"),
        Preprocessing(resize=37, crop=32, squash=True),
        Preprocessing(resize=32, crop=32, pad=True),
    ],
    ids=str,
)
def test_any_shape_is_fitted_as_classify_fits_it(how):
    resize, random = resizer(how), np.random.default_rng(0)
    for size in [*random.integers(1, 200, (40, 2)).tolist(), (3000, 2), (1, 900)]:
        image = photo(tuple(size))
        off = np.abs(resize(image) - fit(image, how))
        assert off.max() <= 2, size  # Each pass rounds, and Pillow may run them in either order.
        assert off.mean() < 0.3, size
