"""Whole CLIP and SigLIP checkpoints with a tokenizer, as small as their classes allow."""

import json
import string

import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

LENGTH = 32
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write_text_model(family, folder):
    """Returns the model, and its tokenizer as transformers loads it."""
    words = ["<unk>", "<pad>", "<s>", *string.ascii_lowercase, " ", ".", "</s>"]
    end = len(words) - 1
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", end)]
    )
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": end}
    config = getattr(tf, f"{family}Config")(
        text_config=SIZES | ids | {"vocab_size": len(words), "max_position_embeddings": LENGTH},
        vision_config=SIZES | {"image_size": 16, "patch_size": 8},
        **({"projection_dim": 12} if family == "CLIP" else {}),
    )
    torch.manual_seed(0)
    model = getattr(tf, f"{family}Model")(config).eval()
    model.save_pretrained(folder)
    tf.SiglipImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return model, tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def write_edge_recipe(folder):
    write_text_model("Siglip", folder / "siglip")
    text = f"version = 1\nextends = 'edge'\n[encoder]\nmodel = '{folder / 'siglip'}'\n"
    (folder / "edge.toml").write_text(f"{text}small_network = 'none'\n")
    return folder / "edge.toml"
