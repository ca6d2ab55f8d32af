"""Encoders in the files that users bring, each with seeded weights."""

import timm
import torch
import transformers as tf

from onesdaug.train.pocket import write_timm_encoder
from tests.support.checkpoints import feat_model

TIMM = {
    "vit-small": "vit_small_patch16_224.augreg_in1k",
    "swin-tiny": "swin_tiny_patch4_window7_224.ms_in1k",
}
# Each kind of block once, at its real width. Tracing takes several seconds a block.
SHALLOW = {"vit-small": {"depth": 2}, "swin-tiny": {"depths": [1, 1, 2, 1]}}


def write_onnx(path, model, example, outputs, *, opset=14, dynamic=True):
    """With the tracing exporter, as Optimum does."""
    axes = {"pixel_values": dict(enumerate(["batch_size", "num_channels", "height", "width"]))}
    torch.onnx.export(
        model.eval(),
        (example,),
        path,
        input_names=["pixel_values"],
        output_names=outputs,
        dynamic_axes=axes if dynamic else None,
        opset_version=opset,
        dynamo=False,
    )
    return path


def optimum_folder(folder):
    """A small DINOv2 in the layout of `optimum-cli export onnx`, and the features that it gives."""

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
            self.model = tf.Dinov2Model(tf.Dinov2Config(image_size=64, patch_size=8, **sizes))

        def forward(self, pixels):
            return self.model(pixels).last_hidden_state

    torch.manual_seed(0)
    network, processor = (
        Outputs(),
        tf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32),
    )
    processor.save_pretrained(folder)
    network.model.config.save_pretrained(folder)
    write_onnx(folder / "model.onnx", network, torch.ones(2, 3, 32, 32), ["last_hidden_state"])
    return lambda images: network.model(**processor(images, return_tensors="pt")).pooler_output


def write_encoder(kind, folder, *, shallow=False):
    """Returns the path for `--encoder`, and the features by its own library, if it has one."""
    if kind == "optimum":
        return folder, optimum_folder(folder)
    if kind not in TIMM:
        folder.mkdir()
        torch.save(feat_model(kind), folder / "max_acc.pth")
        return folder / "max_acc.pth", None
    torch.manual_seed(0)
    arguments = SHALLOW[kind] if shallow else {}
    model = timm.create_model(TIMM[kind], **arguments).half().float().eval()
    config = {"architecture": TIMM[kind].split(".")[0], "pretrained_cfg": model.pretrained_cfg}
    write_timm_encoder(folder, model, config | {"model_args": arguments})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def embed(images):
        maps = model.forward_features(torch.stack([transform(image) for image in images]))
        return model.forward_head(maps, pre_logits=True)

    return folder, embed
