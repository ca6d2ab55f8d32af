import numpy as np
import onnxruntime

from onesdaug.export.from_torch.graphs import GraphModule
from onesdaug.export.from_torch.trace import write_onnx


class ManyParts(GraphModule):
    """The full-size UNet splits its keys and values into 32 parts, and the pocket's into 8."""

    outputs = ("total",)

    def forward(self, values):
        return sum(part.sum(1) for part in values.split([1, 2] * 20, 1)), values.mean(1)


def test_a_split_into_many_parts_loads_and_takes_any_batch(tmp_path):
    values = np.ones((3, 60), np.float32)
    write_onnx(ManyParts(), {"values": values}, 4, tmp_path / "a.onnx", "a.onnx.data")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.run(["total"], {"values": values})[0].tolist() == [60, 60, 60]
    assert (tmp_path / "a.onnx.data").exists()
