import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import Preprocessing
from onesdaug.bundle.recipe import EncoderRecipe, load_recipe
from onesdaug.inputs.images.resizing import fit, source_of
from onesdaug.models.encoders.text_towers import find_text_tower
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.text import words_of
from tests.support.commands import run
from tests.support.pictures import garment
from tests.support.text_models import LENGTH, write_text_model

NAMES = {"Granny-Smith": "granny smith", "ankleBoot_ ": "ankle boot", "a" * 90: "a" * 90}


def transformers_vectors(model, tokenizer):
    rows = []
    for words in NAMES.values():
        prompts = [f"a photo of {words}.", words]
        tokens = tokenizer(prompts, padding="max_length", max_length=LENGTH, truncation=True)
        with torch.no_grad():
            found = model.get_text_features(torch.tensor(tokens.input_ids)).pooler_output
        rows.append(torch.nn.functional.normalize(found).mean(0))
    return torch.nn.functional.normalize(torch.stack(rows)).numpy()


@pytest.mark.parametrize("backend", ["cpu", "openvino", "torch"])
def test_siglips_names_have_the_vectors_of_transformers(edge_bundle, tmp_path, backend):
    with Chain(edge_bundle, backend) as chain:
        found = chain.text_encoder.encode_names(list(NAMES))
    expected = transformers_vectors(*write_text_model("Siglip", tmp_path))
    assert found == pytest.approx(expected, abs=0.03 if backend == "openvino" else 1e-4)


def test_clip_exports_in_half_precision_with_engines_and_pads_the_whole_image(tmp_path, builder):
    expected = transformers_vectors(*write_text_model("CLIP", tmp_path / "clip"))
    options = ("--recipe", "edge", "--encoder", tmp_path / "clip", "--bundle", tmp_path / "bundle")
    told = run("export", "--target", "trt", "--fit", "pad", *options).succeeded().err
    assert "padded to 16 x 16" in told
    bundle = Bundle.open(tmp_path / "bundle")
    assert set(bundle.manifest.engines) == {"encode", "text", "small"}
    with Chain(bundle, "torch") as chain:
        assert chain.text_encoder.encode_names(list(NAMES)) == pytest.approx(expected, abs=0.01)


def test_a_checkpoint_without_its_tokenizer_says_that_names_will_not_be_used(heard, tmp_path):
    write_text_model("Siglip", tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    assert find_text_tower(EncoderRecipe(model=str(tmp_path))) is None
    assert "class names will not be used" in heard.warnings[0]


def test_names_become_words():
    assert {name: words_of(name) for name in NAMES} == NAMES


@pytest.mark.parametrize("size", [(90, 30), (31, 64)])
def test_squashing_and_padding_are_pillows_for_the_encoder_and_for_views(size):
    image, bicubic = garment("coat", 0, size).convert("RGB"), Image.Resampling.BICUBIC
    oracles = {
        "squash": image.resize((32, 32), bicubic),
        "pad": ImageOps.pad(image, (32, 32), bicubic, (128, 128, 128)),
    }
    for how, expected in oracles.items():
        assert np.array_equal(fit(image, Preprocessing(resize=36, crop=32).fitted(how)), expected)
        recipe = load_recipe("pocket").replace(encoder={"fit": how}, generator={"size": 32})
        assert np.array_equal(source_of(image, recipe).pixels, expected)


def test_a_crop_that_discards_much_is_warned_of_once(heard, cpu_bundle):
    images = [Image.new("RGB", (90, 30))] * 70
    sizing = {"preprocessing": cpu_bundle.preprocessing.fitted("crop")}
    cropping = cpu_bundle.with_graphs(
        [cpu_bundle.manifest.graphs["encode"].model_copy(update=sizing)]
    )
    for bundle, count in ((cropping, 1), (cpu_bundle, 0)):
        heard.clear()
        with Chain(bundle) as chain:
            list(chain.embed(images, bundle.settings(views=0)))
        assert ["discards 67%" in one for one in heard.warnings] == [True] * count
