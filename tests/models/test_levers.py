"""Loading what `fast` and `turbo` add to the paper's models."""

import functools
import http.server
import threading

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save_file

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.models.diffusion import lookup
from onesdaug.models.diffusion.adapter import fit_to
from onesdaug.models.diffusion.architectures import FULL_SIZE, POCKET, compact_upscaler
from onesdaug.models.diffusion.lora import merge_lora
from onesdaug.models.lookup import find_models
from onesdaug.models.sources import PINS, Pin

LAYER = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
SMALL = {"layers_per_block": 1, "mid_block_type": None}
TINY = SMALL | {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("CrossAttnDownBlock2D",) * 3,
    "up_block_types": ("CrossAttnUpBlock2D",) * 3,
}


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({}, range(16)),
        ({"layers_per_block": 1}, [0, 2, 4, 6, 8, 9, 11, 12, 14, 15]),
        (SMALL, [0, 2, 4, 6, 8, 9, 11, 12, 14]),
        (TINY, [0, 2, 4, 6, 8, 9, 11, 12, 14]),
    ],
)
def test_a_pruned_unet_gets_the_adapter_layers_of_the_layers_that_it_kept(change, kept):
    with torch.device("meta"):
        adapter = FULL_SIZE.adapter()
    layers = list(adapter.ip_adapter.values())
    fitted = fit_to(adapter, FULL_SIZE.unet_config | change).ip_adapter
    assert [layers.index(layer) for layer in fitted.values()] == list(kept)


@pytest.mark.parametrize(("down", "up"), [("lora_A", "lora_B"), ("lora.down", "lora.up")])
def test_a_lora_in_the_names_of_peft_or_diffusers_merges(tmp_path, down, up):
    unet = POCKET.unet()
    before = unet.get_submodule(LAYER).weight.clone()
    state = {
        f"unet.{LAYER}.{down}.weight": torch.ones(2, 64),
        f"unet.{LAYER}.{up}.weight": torch.ones(64, 2),
    }
    save_file(state, tmp_path / "lora.safetensors")
    merge_lora(unet, tmp_path / "lora.safetensors", 0.25)
    torch.testing.assert_close(unet.get_submodule(LAYER).weight, before + 0.5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"lora_te_text_model_encoder_layers_0_mlp_fc1.alpha": ()}, "no layer of this UNet"),
        ({f"{LAYER}.lora_A.weight": (2, 64)}, "does not fit"),
        ({f"{LAYER}.lora_A.weight": (2, 9), f"{LAYER}.lora_B.weight": (64, 2)}, "does not fit"),
        ({}, "no weights"),
    ],
)
def test_a_lora_is_never_merged_in_part(tmp_path, shapes, message):
    save_file({k: torch.ones(shape) for k, shape in shapes.items()}, tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match=message):
        merge_lora(UNet2DConditionModel(**POCKET.unet_config), tmp_path / "lora.safetensors", 1)


def test_the_compact_upscaler_is_downloaded_once(tmp_path, monkeypatch):
    torch.save({"params": compact_upscaler().state_dict()}, tmp_path / "x4v3.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache" / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def find(name):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return lookup.find_upscaler(load_recipe("fast").replace(upscaler={"model": url}).upscaler)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first = find("x4v3.pth")
        with pytest.raises(OnesdaugError, match=r"404[\s\S]*--upscaler PATH"):
            find("absent.pth")
        monkeypatch.setitem(PINS, f"http://127.0.0.1:{server.server_port}/x4v3.pth?", Pin("0", 5))
        with pytest.raises(OnesdaugError, match="published checksum"):
            find("x4v3.pth?")
        server.shutdown()
    assert find("x4v3.pth").digest == first.digest
    assert first.load().model.state_dict()["body.66.weight"].shape == (48, 64, 3, 3)


def test_fast_and_turbo_have_full_size_stand_ins():
    for name in ("fast", "turbo"):
        models = find_models(load_recipe(name), random=load_recipe(name).models).generator
        networks = models.diffusion.vae.load(), models.upscaler.load().model
        assert [sum(p.numel() for p in n.parameters()) for n in networks] == [2_445_063, 1_213_296]
