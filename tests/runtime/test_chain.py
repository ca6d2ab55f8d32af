import numpy as np
import onnx
import pytest
import timm
import torch
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import StoredFile
from onesdaug.runtime.chain import Chain
from tests.support.commands import run
from tests.support.pictures import POCKET, features, garment, mixed_images, relative


def changed(bundle, name, **changes):
    graphs = bundle.manifest.graphs | {
        name: bundle.manifest.graphs[name].model_copy(update=changes)
    }
    return Bundle(bundle.folder, bundle.manifest.model_copy(update={"graphs": graphs}))


def test_features_do_not_depend_on_batch_size_order_or_company(cpu_bundle):
    images, settings = mixed_images(80), {"noise": 0.25, "views": 2}
    together = features(cpu_bundle, images, **settings)
    assert together.shape[:2] == (80, 3)
    order = np.random.default_rng(0).permutation(80)[:7]
    shuffled = features(cpu_bundle, [images[i] for i in order], batch_size=3, **settings)
    assert relative(shuffled, together[order]) < 1e-3
    assert relative(features(cpu_bundle, images[79:], **settings), together[79:]) < 1e-3
    assert relative(together[:, 1], together[:, 2]) > 0.05


def test_each_feature_is_the_encoders_own_for_the_matching_picture(cpu_bundle):
    """Decoded two at a time out of five, as at full size."""
    bundle, images = changed(cpu_bundle, "decode", max_batch=2), mixed_images(5)
    with Chain(bundle) as chain:
        found = list(chain.embed(images, bundle.settings(noise=0.25, views=2), keep_pictures=True))
    model = timm.create_model(f"local-dir:{POCKET / 'encoder'}", pretrained=True, num_classes=0)
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model) | {"crop_mode": "squash"}
    )
    for image, embedding in zip(images, found, strict=True):
        pixels = torch.stack(
            [transform(x) for x in (image, *map(Image.fromarray, embedding.pictures))]
        )
        assert relative(embedding.features, model.eval()(pixels).detach().numpy()) < 1e-4
    whole = features(cpu_bundle, images, noise=0.25, views=2)
    assert relative(np.stack([embedding.features for embedding in found]), whole) < 1e-3


def test_settings_can_change_on_a_loaded_chain(cpu_bundle):
    with Chain(cpu_bundle) as chain:
        for noise in (0.25, 0.7, 0, 0.5):
            (found,) = chain.embed([garment()], cpu_bundle.settings(noise=noise))
            assert np.array_equal(found.features, features(cpu_bundle, [garment()], noise=noise)[0])


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "stage", ["upscale-8", "condition", "perturb", "denoise", "decode", "encode"]
)
def test_a_nan_or_infinity_stops_the_run_and_names_the_stage(
    cpu_bundle, copy_of, tmp_path, stage, poison
):
    bundle = copy_of(cpu_bundle)
    graph = bundle.manifest.graphs[stage]
    model = onnx.load(bundle.path(graph.onnx), load_external_data=False).graph
    stored = {tensor.name: tensor for tensor in model.initializer if tensor.external_data}
    last = [
        n.input[1] for n in model.node if n.op_type in ("Conv", "MatMul") and n.input[1] in stored
    ][-1]
    place = onnx.external_data_helper.ExternalDataInfo(stored[last])
    path = bundle.path(graph.weights)
    with path.open("r+b") as file:
        file.seek(place.offset)
        file.write(np.full(place.length // 4, poison, np.float32).tobytes())
    changed(bundle, stage, weights=StoredFile.of(path, graph.weights.path)).save()

    garment(size=(8, 8)).save(tmp_path / "a.png")
    episode, report = tmp_path / "episode.json", tmp_path / "report.html"
    episode.write_text('{"support": {"a": "a.png", "b": "a.png"}, "query": ["a.png"]}')
    outcome = run("infer", episode, "--bundle", bundle.folder, "--noise", 0.25, "--report", report)
    outcome.failed(1, f"The {stage} stage gave NaN or infinity")
    assert not report.exists()


def test_an_image_that_cannot_be_read_does_not_cost_those_before_it(cpu_bundle):
    def images():
        yield from mixed_images(2)
        raise OSError("unreadable")

    with Chain(cpu_bundle, batch_size=2) as chain:
        found = chain.embed(images(), cpu_bundle.settings(views=0))
        both = np.stack([next(found).features for _ in range(2)])
        with pytest.raises(OSError, match="unreadable"):
            next(found)
    assert np.array_equal(both, features(cpu_bundle, mixed_images(2), views=0))
