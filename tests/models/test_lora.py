"""A LoRA is merged at the strength that diffusers or PEFT gives it."""

import json

import peft
import pytest
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file

from onesdaug.errors import InputError
from onesdaug.files import file_digest, key_of
from onesdaug.models.diffusion.lora import merge_lora
from tests.models.published import edit_weights, pocket_with
from tests.support.oracle import load_pipeline
from tests.support.pictures import POCKET

LAYER = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k"
WEIGHTS = "pytorch_lora_weights.safetensors"


def pocket_unet():
    return UNet2DConditionModel.from_pretrained(POCKET / "generator/unet", variant="fp16")


def config(**changes):
    torch.manual_seed(0)
    layers = ["to_q", "to_k", "to_out.0", "conv1"]
    options = {"r": 4, "lora_alpha": 16, "target_modules": layers, "init_lora_weights": False}
    return peft.LoraConfig(**options | changes)


def assert_merged_as(lora, oracle):
    ours = pocket_with(lora=lora).generator.diffusion.unet.load()
    torch.testing.assert_close(ours.state_dict(), oracle.state_dict())
    assert not torch.equal(*(u.get_submodule(LAYER).weight for u in (ours, pocket_unet())))


def fused_by_diffusers(folder):
    pipeline = load_pipeline(POCKET, adapter=False)
    pipeline.load_lora_weights(folder, weight_name=WEIGHTS)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return pipeline.unet


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"use_rslora": True},
        {
            "alpha_pattern": {"attn2.to_k": 2, r"^down_blocks\..*conv1": 1},
            "rank_pattern": {"to_q": 2},
        },
    ],
)
def test_a_loras_alpha_in_its_metadata_gives_the_weights_of_diffusers(tmp_path, changes):
    (unet := pocket_unet()).add_adapter(settings := config(**changes))
    StableDiffusionPipeline.save_lora_weights(
        tmp_path,
        peft.get_peft_model_state_dict(unet),
        unet_lora_adapter_metadata=settings.to_dict(),
    )
    assert_merged_as(tmp_path, fused_by_diffusers(tmp_path))


def test_the_alpha_of_a_lora_that_a_unet_saved_alone_is_read(tmp_path):
    (unet := pocket_unet()).add_adapter(config())
    unet.save_lora_adapter(tmp_path)
    unet.fuse_lora()
    unet.unload_lora()
    assert_merged_as(tmp_path / WEIGHTS, unet)


def test_the_alpha_in_pefts_adapter_config_is_read(tmp_path):
    (model := peft.get_peft_model(pocket_unet(), config())).save_pretrained(tmp_path)
    assert_merged_as(tmp_path, model.merge_and_unload())


def test_a_lora_of_attention_processors_gives_the_weights_of_diffusers(tmp_path):
    block = f"unet.{LAYER.removesuffix('.to_k')}.processor"
    shapes = {"to_k_lora.down": (2, 32), "to_k_lora.up": (64, 2)}
    shapes |= {"to_out_lora.down": (2, 64), "to_out_lora.up": (64, 2)}
    save_file(
        {f"{block}.{k}.weight": torch.randn(v) for k, v in shapes.items()}, tmp_path / WEIGHTS
    )
    assert_merged_as(tmp_path, fused_by_diffusers(tmp_path))


def test_each_layer_of_a_kohya_lora_gets_its_own_rank_and_alpha(tmp_path):
    """The oracle is the definition: weight + scale * alpha / rank * up @ down."""
    torch.manual_seed(0)
    expected, state = pocket_unet().requires_grad_(False), {}
    for number, (name, layer) in enumerate(expected.named_modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            key, (outputs, *inputs) = f"lora_unet_{name.replace('.', '_')}", layer.weight.shape
            rank = 1 + number % 3
            alpha = number % 5 or rank
            down = torch.randn(rank, *inputs).half()
            up = torch.randn(outputs, rank, *[1] * len(inputs[1:])).half()
            state |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
            state |= {f"{key}.alpha": torch.tensor(float(alpha))} if number % 5 else {}
            change = up.float().flatten(1) @ down.float().flatten(1)
            layer.weight += 0.5 * alpha / rank * change.view_as(layer.weight)
    save_file(state, tmp_path / WEIGHTS)
    merge_lora(ours := pocket_unet(), tmp_path / WEIGHTS, 0.5)
    torch.testing.assert_close(ours.state_dict(), expected.state_dict())


def write_lora(path, alpha, **more):
    state = {f"unet.{LAYER}.lora_A.weight": (4, 32), f"unet.{LAYER}.lora_B.weight": (64, 4)}
    metadata = {"lora_adapter_metadata": json.dumps({"unet.r": 4, "unet.lora_alpha": alpha})}
    save_file({k: torch.ones(shape) for k, shape in state.items()} | more, path, metadata)
    return path


def test_only_a_lora_whose_metadata_changes_its_strength_gets_a_new_digest(tmp_path):
    plain = pocket_with().digests()["unet"]
    for alpha in (4, 16):
        file = write_lora(tmp_path / WEIGHTS, alpha)
        of_the_files = key_of(plain, key_of([file_digest(file)]), 1.0)
        assert (pocket_with(lora=file).digests()["unet"] == of_the_files) == (alpha == 4)


def test_a_lora_with_two_different_alphas_is_refused(tmp_path):
    file = write_lora(tmp_path / WEIGHTS, 16, **{f"unet.{LAYER}.alpha": torch.tensor(2.0)})
    with pytest.raises(InputError, match="alpha of 2 in its tensors and of 16"):
        pocket_with(lora=file)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"unet.{LAYER}.lora_A.weight", (4, 2048), "made for SDXL"),
        (f"lora_unet_{LAYER.replace('.', '_')}.lora_down.weight", (4, 1024), "Stable Diffusion 2"),
        ("lora_te2_text_model_encoder_layers_0_mlp_fc1.alpha", (), "made for SDXL"),
        ("transformer.single_transformer_blocks.0.attn.to_q.lora_A.weight", (4, 8), "for Flux"),
        ("transformer.transformer_blocks.0.attn.to_q.lora_A.weight", (4, 8), "Stable Diffusion 3"),
        (f"unet.{LAYER}.lora_magnitude_vector", (64,), "is a DoRA"),
    ],
)
def test_a_lora_of_another_family_or_kind_is_refused_by_name(tmp_path, name, shape, message):
    file = write_lora(tmp_path / WEIGHTS, 4)
    edit_weights(file, lambda state: state | {name: torch.ones(shape)})
    with pytest.raises(InputError, match=message):
        pocket_with(lora=file)
