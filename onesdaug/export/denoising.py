"""The graphs of one denoising step: the whole UNet, and its shallowest layers on stored features.

Both take two guidance branches or one, along an axis of variable length, so that unguided steps
need no second copy of the weights. The UNet's batch holds all images of one branch, then the next.
"""

from __future__ import annotations

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from onesdaug.export import rewrites
from onesdaug.export.attention import AttentionContext, TabledAttention
from onesdaug.export.graphs import GraphModule, health
from onesdaug.models.adapter import cross_attention_layers


class _Step(GraphModule):
    shared = ("text_kv", "blank_kv", "conditioned", "time", "step")
    branched = ("text_kv", "conditioned", "deep")

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet
        self.widths = [layer.inner_dim for layer in cross_attention_layers(unet)]
        self.rows = rewrites.BatchLayout()

    def specialise(self, *, joint: bool) -> None:
        """From here on the UNet takes ready keys and values, and only this graph can call it."""
        rewrites.share_start(self.unet, self.rows)
        rewrites.share_last_skip(self.unet, self.rows)
        rewrites.fuse_projections(self.unet)
        for index, layer in enumerate(cross_attention_layers(self.unet)):
            layer.set_processor(TabledAttention(index, self.rows, joint=joint))

    def _step(
        self, latents: Tensor, carried: Tensor, *tables: Tensor, deep: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The next latents, the estimate of the clean ones, and the deep features."""
        image_kv, text_kv, blank_kv, conditioned, time, step = tables
        keep, add, carry, clean_keep, clean_add, guidance, adapter_scale = step.unbind()
        rows, unet = self.rows, self.unet
        rows.branches, rows.batch = text_kv.shape[0], latents.shape[0]
        sizes = [width for width in self.widths for _ in ("key", "value")]
        share = conditioned.to(image_kv.dtype)[:, None, None, None]
        image_kv = (share * image_kv + (1 - share) * blank_kv).flatten(0, 1)
        context = AttentionContext(
            text_kv.split(sizes, -1), image_kv.split(sizes, -1), adapter_scale
        )
        time = time[None].to(self.compute)

        first = unet.conv_in(latents.to(self.compute))
        if deep is None:
            deep = self._deep(first, time, context)
        else:
            deep = deep.to(self.compute).transpose(0, 1).flatten(0, 1)
        hidden = _layer(unet.up_blocks[-1], -1, deep, rows.repeat(first), time, context)
        noise = rows.apart(unet.conv_out(unet.conv_act(unet.conv_norm_out(hidden))).float())
        guided = noise[0] + guidance * (noise[-1] - noise[0])
        return (
            keep * latents + add * guided + carry * carried,
            clean_keep * latents + clean_add * guided,
            rows.apart(deep).transpose(0, 1).to(text_kv.dtype),
        )

    def _deep(self, hidden: Tensor, time: Tensor, context: AttentionContext) -> Tensor:
        """All that lies between the first convolution and the layer that takes it as a skip."""

        def given(block: nn.Module) -> dict[str, object]:
            attends = getattr(block, "has_cross_attention", False)
            return {"temb": time} | ({"encoder_hidden_states": context} if attends else {})

        unet, skips = self.unet, list[Tensor]()
        for block in unet.down_blocks:
            hidden, more = block(hidden, **given(block))
            skips += more
        if unet.mid_block is not None:
            hidden = unet.mid_block(hidden, **given(unet.mid_block))
        for block in unet.up_blocks[:-1]:
            count = len(block.resnets)
            hidden = block(hidden, tuple(skips[-count:]), **given(block))
            skips = skips[:-count]
        for index, skip in enumerate(reversed(skips)):
            hidden = _layer(unet.up_blocks[-1], index, hidden, skip, time, context)
        return hidden


def _layer(
    block: nn.Module,
    index: int,
    hidden: Tensor,
    skip: Tensor,
    time: Tensor,
    context: AttentionContext,
) -> Tensor:
    layers = dict(block.named_children())
    hidden = list(layers["resnets"].children())[index](torch.cat([hidden, skip], 1), time)
    if "attentions" in layers:
        attention = list(layers["attentions"].children())[index]
        hidden = attention(hidden, encoder_hidden_states=context, return_dict=False)[0]
    return hidden


class Denoise(_Step):
    def __init__(self, unet: UNet2DConditionModel, *, gives_deep: bool = False) -> None:
        super().__init__(unet)
        self.outputs = ("next_latents", "estimate", *["deep"] * gives_deep)

    def forward(
        self,
        latents: Tensor,
        carried: Tensor,
        image_kv: Tensor,
        text_kv: Tensor,
        blank_kv: Tensor,
        conditioned: Tensor,
        time: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, ...]:
        found = self._step(latents, carried, image_kv, text_kv, blank_kv, conditioned, time, step)
        return *found[: len(self.outputs)], health(found[0])


class Shallow(_Step):
    """DeepCache (Ma et al., 2024) at its shallowest branch."""

    outputs = ("next_latents", "estimate")

    def forward(
        self,
        deep: Tensor,
        latents: Tensor,
        carried: Tensor,
        image_kv: Tensor,
        text_kv: Tensor,
        blank_kv: Tensor,
        conditioned: Tensor,
        time: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, ...]:
        tables = image_kv, text_kv, blank_kv, conditioned, time, step
        next_latents, estimate, _ = self._step(latents, carried, *tables, deep=deep)
        return next_latents, estimate, health(next_latents)
