"""Finding and loading the text tower of a CLIP or SigLIP checkpoint, with its tokenizer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError, OnesdaugError
from onesdaug.models.encoders.from_weights import SiglipText, plain_text_tower
from onesdaug.models.sources import TRANSFORMERS_FILES, FoundModel, ModelSource, half_names
from onesdaug.models.torch_setup import start_torch

if TYPE_CHECKING:
    from torch import Tensor, nn

log = logging.getLogger(__name__)
_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_WEIGHTS = (*TRANSFORMERS_FILES, *half_names(TRANSFORMERS_FILES))


@dataclass(frozen=True)
class TextTower:
    """A loaded text transformer, its projection into the images' space, and its tokenizer."""

    transformer: nn.Module
    projection: nn.Module
    end_token: int | None
    """CLIP is causal, and reads its result at this token. SigLIP has none: it reads the last."""
    tokenizer: str
    """The JSON of a tokenizer that pads and truncates to the transformer's length."""
    original: Callable[[Tensor], Tensor]
    """transformers' own way from token numbers to vectors, which export checks ours against."""


@dataclass(frozen=True)
class PlainTextTower:
    """SigLIP's text tower as weights, which need no torch, and its tokenizer."""

    tower: SiglipText
    tokenizer: str


def find_text_tower(recipe: EncoderRecipe) -> FoundModel[TextTower | PlainTextTower] | None:
    """Find the encoder's text tower. If it has none, say so and return None."""
    source = ModelSource(recipe.model, "encoder")
    file = source.first("config.json")
    config = source.read_json(file) if file else {}
    if config.get("model_type") not in ("clip", "siglip") or not source.has(*_WEIGHTS):
        log.info(
            f"{recipe.model} is not a whole CLIP or SigLIP checkpoint. It has no text tower, so "
            "class names will not be used."
        )
        return None
    needed = source.optional(_TOKENIZER, _SETTINGS)
    if len(needed) < 2 and not source.local:
        raise OnesdaugError(
            f"Cannot download {_TOKENIZER} and {_SETTINGS} of {recipe.model}, which class names "
            "need. Check that the hub has them and can be reached, or export with --no-names."
        )
    if len(needed) < 2:
        log.warning(
            f"{recipe.model} lacks {_TOKENIZER} or {_SETTINGS}, so class names will not be used. "
            "Copy both from the model that it was made from, and export again."
        )
        return None
    files = source.files("", *_WEIGHTS)
    if plain := plain_text_tower(source, config, files):
        read = partial(_tokenizer, source, needed[0], needed[1], plain.length, clip=False)
        return source.part([*files, *needed], lambda: PlainTextTower(plain, read()[0]))
    start_torch()
    return source.part([*files, *needed], lambda: _load(source, config, files[1], *needed))


def _load(
    source: ModelSource, config: dict[str, Any], weights: Path, vocabulary: Path, settings: Path
) -> TextTower:
    from transformers import CLIPTextModelWithProjection, SiglipTextModel

    from onesdaug.models.weights import load_and_report

    clip = config["model_type"] == "clip"
    width = {key: config[key] for key in ("projection_dim",) if clip and key in config}
    kind = CLIPTextModelWithProjection if clip else SiglipTextModel
    model, report = load_and_report(kind, weights, **width)
    report.check(source, weights)
    transformer, length = getattr(model, "text_model", model), model.config.max_position_embeddings
    tokenizer, end = _tokenizer(source, vocabulary, settings, length, clip=clip)
    return TextTower(
        transformer,
        model.text_projection if clip else transformer.head,
        end,
        tokenizer,
        lambda tokens: model(input_ids=tokens)["text_embeds" if clip else "pooler_output"],
    )


def _tokenizer(
    source: ModelSource, vocabulary: Path, settings: Path, length: int, *, clip: bool
) -> tuple[str, int | None]:
    """Return the JSON of a tokenizer that pads and truncates to `length`, and CLIP's end token."""
    tokenizer = Tokenizer.from_file(str(vocabulary))
    tokenizer.no_padding()
    end = tokenizer.encode("").ids[-1] if clip else None
    # CLIP reads nothing after its end token, so any other can pad. SigLIP reads its padding.
    pad = source.read_json(settings)["pad_token"]
    pad = pad["content"] if isinstance(pad, dict) else pad
    pad_id = int(end == 0) if clip else tokenizer.token_to_id(pad)
    if pad_id is None:
        raise InputError(f"{vocabulary} lacks the token {pad!r}. Copy the tokenizer's files again.")
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id), length=length)
    return tokenizer.to_str(), end
