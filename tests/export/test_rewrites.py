"""Each rewrite against the unchanged module."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from onesdaug.export.from_torch import denoising, rewrites
from onesdaug.models.diffusion.adapter import cross_attention_layers
from onesdaug.models.diffusion.architectures import FULL_SIZE, POCKET
from onesdaug.models.weights import seeded
from tests.support.pictures import relative


def counted(network, *inputs, **options):
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = network(*inputs, **options)
    return getattr(output, "sample", output), counter.get_total_flops()


def share_of_work(rewrite, network, *inputs):
    rewritten = deepcopy(network.eval())
    rewrite(rewritten)
    (found, work), (expected, before) = counted(rewritten, *inputs), counted(network, *inputs)
    assert relative(found.numpy(), expected.numpy()) < 1e-5
    return work / before


@seeded(0)
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 4)])
def test_a_transposed_convolution_equals_upsampling_to_the_very_edge(size):
    layer = nn.Sequential(Upsample2D(3, use_conv=True, out_channels=5))
    share = share_of_work(rewrites.transpose_upsampling, layer, torch.randn(2, 3, *size))
    assert share == pytest.approx(4 / 9)


@seeded(0)
def test_the_vae_and_the_upscaler_both_lose_work():
    rewrite = rewrites.transpose_upsampling
    assert share_of_work(rewrite, POCKET.vae().decoder, torch.randn(1, 4, 8, 8)) < 0.95
    assert share_of_work(rewrite, POCKET.upscaler(), torch.rand(1, 3, 5, 6)) < 0.95


@seeded(0)
@pytest.mark.parametrize(
    "layers",
    [
        lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(2, 2, 3, padding=1)),
        lambda: (nn.Upsample(scale_factor=3), nn.Conv2d(2, 2, 3, padding=1)),
        lambda: (nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 3)),
        lambda: (nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 3, padding=1, groups=2)),
        lambda: (nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 3, 1, 1, padding_mode="reflect")),
        lambda: (Upsample2D(2),),
    ],
)
def test_other_upsampling_is_left_alone(layers):
    network = nn.Sequential(*layers(), nn.Conv2d(2, 2, 1))
    assert share_of_work(rewrites.transpose_upsampling, network, torch.randn(1, 2, 4, 4)) == 1


def guided_inputs():
    return torch.randn(3, 4, 8, 8).repeat(2, 1, 1, 1), 500, torch.randn(6, 5, 32)


@seeded(0)
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"use_linear_projection": True, "transformer_layers_per_block": 2, "layers_per_block": 2},
        {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D")},
    ],
)
def test_the_branches_share_their_start_and_still_part_at_the_first_cross_attention(change):
    unet = UNet2DConditionModel(**POCKET.unet_config | change)

    def as_in_the_graph(hidden_states, temb, **_):
        return {"hidden_states": hidden_states[:3], "temb": temb[:1]}

    def rewrite(unet):
        rewrites.share_start(unet, rewrites.BatchLayout(2, 3))
        unet.down_blocks[0].register_forward_pre_hook(
            lambda _, args, given: (args, given | as_in_the_graph(**given)),
            with_kwargs=True,
        )

    assert share_of_work(rewrite, unet, *guided_inputs()) < 0.98


@seeded(0)
@pytest.mark.parametrize(("groups", "share"), [(8, 0.99), (1, 1)])
def test_the_branches_share_the_last_skip_unless_a_group_mixes_it(groups, share):
    unet = UNet2DConditionModel(**POCKET.unet_config | {"norm_num_groups": groups})
    rewrite = partial(rewrites.share_last_skip, rows=rewrites.BatchLayout(2, 3))
    assert share - 0.02 < share_of_work(rewrite, unet, *guided_inputs()) < share


@seeded(0)
def test_fused_projections_do_the_same_work_in_fewer_products():
    unet = POCKET.unet()
    assert share_of_work(rewrites.fuse_projections, unet, *guided_inputs()) == 1
    before = sum(isinstance(layer, nn.Linear) for layer in unet.modules())
    rewrites.fuse_projections(unet)
    assert sum(isinstance(layer, nn.Linear) for layer in unet.modules()) == before - 2 * 4


def test_at_full_size_and_noise_0_7_the_chain_does_7_percent_less_than_diffusers():
    with torch.device("meta"):
        unet, vae = FULL_SIZE.unet(), FULL_SIZE.vae()
        latents = torch.zeros(1, 4, 64, 64)
        # Without the adapter and the text encoder, which would only add to diffusers' count.
        step = counted(unet, latents.repeat(2, 1, 1, 1), 1, torch.zeros(2, 77, 768))[1]
        same = counted(vae.encoder, torch.zeros(1, 3, 512, 512))[1] + 0.335e12  # With CLIP.
        theirs = same + 8 * step + counted(vae.decoder, latents)[1]

        denoise, width = (
            denoising.Denoise(unet),
            2 * sum(x.inner_dim for x in cross_attention_layers(unet)),
        )
        denoise.specialise(joint=False)
        tables = [torch.zeros(shape) for shape in [(1, 4, width), (2, 77, width), (4, width)]]
        for network in (denoise, vae):
            rewrites.transpose_upsampling(network)
        our_step = counted(denoise, latents, latents, *tables, *map(torch.zeros, (2, 1280, 7)))[1]
        ours = same + 8 * our_step + counted(vae.decoder, latents)[1]
    assert step == pytest.approx(2 * 0.803e12, rel=0.002)
    assert ours / theirs < 0.93
