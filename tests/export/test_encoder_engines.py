"""Each encoder of the method: FP16 graphs, half arithmetic and real engines."""

import pytest
import torch

from onesdaug.bundle import Bundle
from onesdaug.engines.build import find_builder
from onesdaug.errors import BackendError
from tests.support.commands import run
from tests.support.encoders import SHALLOW, write_encoder
from tests.support.pictures import features, garment, photo, relative

WIDTHS = {"convnet": 64, "resnet12": 640, "vit-small": 384, "swin-tiny": 768, "optimum": 32}
IMAGES = [photo((101, 60)), garment(), photo((84, 84))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "shallow"),
    [(kind, kind in SHALLOW) for kind in WIDTHS]
    + [pytest.param(kind, False, marks=pytest.mark.full_size) for kind in SHALLOW],
)
def test_an_encoder_exports_in_fp16_and_builds_as_an_engine(tmp_path, kind, shallow):
    path, embed = write_encoder(kind, tmp_path / "model", shallow=shallow)
    folder = ("--bundle", tmp_path / "bundle")
    run(
        "export",
        "--target",
        "torch",
        "--generator",
        "none",
        "--encoder",
        path,
        "--fit",
        "crop",
        *folder,
    ).succeeded()
    bundle = Bundle.open(tmp_path / "bundle")
    graph, found = bundle.manifest.graphs["encode"], features(bundle, IMAGES)[:, 0]
    assert (graph.precision, graph.fp32_parts, found.shape[1]) == ("fp16", (), WIDTHS[kind])
    with torch.no_grad():
        expected = embed(IMAGES).numpy() if embed else features(bundle, IMAGES, "cpu")[:, 0]
    assert 1e-5 < relative(found, expected) < 1e-2

    try:
        on_gpu = find_builder().gpu
    except BackendError as reason:
        pytest.skip(str(reason))
    engine = run("build", *folder, "--json").json()["manifest"]["engines"]["encode"]
    assert engine["file"]["size"] > graph.weights.size / 2
    if on_gpu:
        assert relative(features(Bundle.open(bundle.folder), IMAGES)[:, 0], expected) < 1e-2
