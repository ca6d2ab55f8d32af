"""The graphs of one denoising step: the whole UNet, and its shallowest layers on stored features.

Both take two guidance branches or one, along an axis of variable length, so that unguided steps
need no second copy of the weights. The UNet's batch holds all images of one branch, then the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn
from torch.nn import functional

from onesdaug.export.from_torch import rewrites
from onesdaug.export.from_torch.graphs import GraphModule, health
from onesdaug.export.from_torch.rewrites import BatchLayout
from onesdaug.models.diffusion.adapter import cross_attention_layers


@dataclass(frozen=True)
class AttentionContext:
    """Precomputed keys and values, passed through diffusers' blocks as `encoder_hidden_states`."""

    text: Sequence[Tensor]
    """Key, value, key, value, ... for each layer: (branches, tokens, width)."""
    image: Sequence[Tensor]
    """The image's keys and values, in the same order: (branches x batch, tokens, width)."""
    adapter_scale: Tensor


class TabledAttention:
    """A diffusers processor for cross-attention layer `index`, on precomputed keys and values."""

    def __init__(self, index: int, rows: BatchLayout, *, joint: bool) -> None:
        self.rows = rows
        self.parts = slice(2 * index, 2 * index + 2)
        self.joint = joint

    def __call__(
        self,
        attn: Attention,
        hidden_states: Tensor,
        encoder_hidden_states: AttentionContext,
        attention_mask: None = None,
    ) -> Tensor:
        """Attend to the text and the image, from and to (branches x batch, tokens, width)."""

        def heads(tokens: Tensor) -> Tensor:
            return tokens.to(hidden_states.dtype).unflatten(2, (attn.heads, -1)).transpose(1, 2)

        def for_each_image(by_branch: Tensor) -> Tensor:
            return by_branch[:, None].expand(-1, self.rows.batch, -1, -1).flatten(0, 1)

        context = encoder_hidden_states
        query = heads(attn.to_q(hidden_states))
        text = [heads(for_each_image(part)) for part in context.text[self.parts]]
        image = [heads(part) for part in context.image[self.parts]]
        scale = context.adapter_scale.to(hidden_states.dtype)

        def attend(key: Tensor, value: Tensor) -> Tensor:
            mixed = functional.scaled_dot_product_attention(query, key, value)
            return mixed.transpose(1, 2).flatten(2)

        if self.joint:
            key, value = (torch.cat([t, scale * i], 2) for t, i in zip(text, image, strict=True))
            mixed = attend(key, value)
        else:
            mixed = attend(*text) + scale * attend(*image)
        return attn.to_out[0](mixed)


class _Step(GraphModule):
    """The code that both denoising graphs share: the UNet, guidance and the sampler's update."""

    shared = ("text_kv", "blank_kv", "conditioned", "time", "step")
    branched = ("text_kv", "conditioned", "deep")

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet
        self.widths = [layer.inner_dim for layer in cross_attention_layers(unet)]
        self.rows = rewrites.BatchLayout()

    def specialise(self, *, joint: bool) -> None:
        """Rewrite the UNet in place to take precomputed keys and values, and to do less work.

        Afterwards only this graph can call it. `joint` selects one attention over text and image
        together, instead of one over each.
        """
        rewrites.share_start(self.unet, self.rows)
        rewrites.share_last_skip(self.unet, self.rows)
        rewrites.fuse_projections(self.unet)
        for index, layer in enumerate(cross_attention_layers(self.unet)):
            layer.set_processor(TabledAttention(index, self.rows, joint=joint))

    def _step(
        self, latents: Tensor, carried: Tensor, *tables: Tensor, deep: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next latents, the estimate of the clean ones, and the deep features."""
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
        """Run the layers between the first convolution and the layer that takes it as a skip."""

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
    """One denoising step through the whole UNet. It can also output the deep features for reuse."""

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
        """Return the next latents, the clean estimate, the deep features if wanted, and health.

        `latents`, `carried` and the first two results are (batch, channels, side, side). The deep
        features are (batch, branches, width, side, side). `image_kv` is (batch, tokens, width),
        `text_kv` (branches, tokens, width) and `blank_kv` (tokens, width). `conditioned` is 1 for a
        branch that sees the image and 0 for one that sees the blank. `time` is the timestep's
        embedding, and `step` comes from `Step.constants`.
        """
        found = self._step(latents, carried, image_kv, text_kv, blank_kv, conditioned, time, step)
        return *found[: len(self.outputs)], health(found[0])


class Shallow(_Step):
    """One denoising step that reuses deep features, and runs only the UNet's outermost layers.

    This is DeepCache (Ma et al., 2024) at its shallowest branch.
    """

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
        """Return the next latents, the estimate of the clean ones, and health.

        `deep` is (batch, branches, width, side, side), from an earlier step. The other shapes are
        those of `Denoise.forward`.
        """
        tables = image_kv, text_kv, blank_kv, conditioned, time, step
        next_latents, estimate, _ = self._step(latents, carried, *tables, deep=deep)
        return next_latents, estimate, health(next_latents)
