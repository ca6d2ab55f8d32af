"""The exact versions of the manual's models, so that everyone gets the same weights."""

from __future__ import annotations

from typing import NamedTuple


class Pin(NamedTuple):
    """One version of a published model, and what its download takes."""

    version: str
    """The commit of a hub repository, or the SHA-256 of the file at a URL."""
    megabytes: int
    largest_file: str = ""
    """The file whose presence in the hub's cache shows that the model has been downloaded."""


PINS = {
    "stable-diffusion-v1-5/stable-diffusion-v1-5": Pin(
        "451f4fe16113bff5a5d2269ed5ad43b0592e9a14",
        2134,
        "unet/diffusion_pytorch_model.fp16.safetensors",
    ),
    "h94/IP-Adapter": Pin(
        "018e402774aeeddd60609b4ecdb7e298259dc729", 2573, "models/image_encoder/model.safetensors"
    ),
    "Comfy-Org/Real-ESRGAN_repackaged": Pin(
        "ea19b4cd14f85a5b914eee8aa7ff77bc371039a0", 67, "RealESRGAN_x4plus.safetensors"
    ),
    "timm/vit_small_patch16_224.augreg_in1k": Pin(
        "9f817e4a98515abc212f00cd836b960c556029d8", 88, "model.safetensors"
    ),
    "google/siglip-base-patch16-224": Pin(
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", 815, "model.safetensors"
    ),
    "facebook/dinov2-small": Pin(
        "ed25f3a31f01632728cabb09d1542f84ab7b0056", 88, "model.safetensors"
    ),
    "facebook/dinov2-base": Pin(
        "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 346, "model.safetensors"
    ),
    "madebyollin/taesd": Pin(
        "614f76814bbe30edbe2e627ace1c2234c81a2c0e", 10, "diffusion_pytorch_model.safetensors"
    ),
    "latent-consistency/lcm-lora-sdv1-5": Pin(
        "cf2fced511dbe7e26c8d1d397e728fbab875db4b", 135, "pytorch_lora_weights.safetensors"
    ),
    "https://github.com/xinntao/Real-ESRGAN/releases/download/v0.2.5.0/realesr-general-x4v3.pth": (
        Pin("8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292", 5)
    ),
}
