"""`onesdaug export` and `onesdaug build`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from onesdaug.cli import groups, options, panels
from onesdaug.cli.display import show, show_json
from onesdaug.engines.table import BACKENDS

if TYPE_CHECKING:
    from onesdaug.bundle import Bundle

_ENCODER = "The encoder (default: the recipe's, with its own preprocessing)"
_PRECISION = "Precision"
_DEFAULTS = ", ".join(f"{info.precisions[0]} for {name}" for name, info in BACKENDS.items())
_Colour = tuple[float, float, float]


def _model(help: str) -> object:
    return Option(metavar="SPEC", help=help, rich_help_panel=panels.GENERATOR)


def _encoder(metavar: str, help: str) -> object:
    return Option(metavar=metavar, help=help, rich_help_panel=_ENCODER)


@groups.read_options(*groups.IMAGES)
def export(
    target: Annotated[
        options.Target | None,
        Option(
            help="TensorRT engines, ONNX Runtime on CUDA or the CPU, PyTorch, or OpenVINO. "
            "Default for `edge`: the fastest CPU runtime that is installed."
        ),
    ] = None,
    recipe: Annotated[
        str, Option(help="`edge`, `paper`, `fast`, `turbo`, `pocket` or a TOML file.")
    ] = "paper",
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    encoder: Annotated[
        str | None, _encoder("SPEC", "A hub id, a folder, a checkpoint or ONNX.")
    ] = None,
    generator: Annotated[
        str | None, _model("A diffusers hub id or folder, a single file, or `none`.")
    ] = None,
    generator_config: Annotated[
        str | None, _model("For a single file: a diffusers hub id or folder with its configs.")
    ] = None,
    adapter: Annotated[str | None, _model("IP-Adapter's hub id, folder or single file.")] = None,
    adapter_weights: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Within the adapter: light or plus.",
            rich_help_panel=panels.GENERATOR,
        ),
    ] = None,
    image_encoder: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The adapter's CLIP, if not its own.",
            rich_help_panel=panels.GENERATOR,
        ),
    ] = None,
    upscaler: Annotated[str | None, _model("A hub id, folder, file or URL, or `none`.")] = None,
    vae: Annotated[
        str | None, _model("A hub id, folder or file, or `none` for the generator's own.")
    ] = None,
    lora: Annotated[str | None, _model("A LoRA to merge into the UNet, or `none`.")] = None,
    feature_reuse: Annotated[
        bool | None,
        Option(help="Allow --reuse-interval above 1.", rich_help_panel=panels.GENERATOR),
    ] = None,
    tiled_vae: Annotated[
        bool | None, Option(help="Less memory at sizes over 512.", rich_help_panel=panels.GENERATOR)
    ] = None,
    size: Annotated[
        int | None, Option(help="The generator's side in pixels.", rich_help_panel=panels.GENERATOR)
    ] = None,
    prompt: Annotated[
        str | None, Option(help="The text prompt.", rich_help_panel=panels.GENERATOR)
    ] = None,
    attention: Annotated[
        Literal["decoupled", "joint"] | None,
        Option(help="Two softmaxes over text and image, or one.", rich_help_panel=panels.GENERATOR),
    ] = None,
    upsampling: Annotated[
        Literal["transposed", "plain"] | None,
        Option(
            help="Two forms with the same output. Bench both.", rich_help_panel=panels.GENERATOR
        ),
    ] = None,
    names: Annotated[
        bool | None,
        Option(
            help="Export CLIP's or SigLIP's text tower, for class names.", rich_help_panel=_ENCODER
        ),
    ] = None,
    small_network: Annotated[
        str | None, _encoder("SPEC", "The MobileNet that makes `watch` faster, or `none`.")
    ] = None,
    fit: Annotated[
        Literal["crop", "squash", "pad"] | None,
        Option(help="How images are made square. Default: squash.", rich_help_panel=_ENCODER),
    ] = None,
    resize: Annotated[int | None, _encoder("N", "The short side, before the crop.")] = None,
    crop: Annotated[
        int | None,
        Option(
            "--encoder-size",
            "--crop",
            metavar="N",
            help="The side of the square that the encoder sees. 160 halves the cost of `edge`.",
            rich_help_panel=_ENCODER,
        ),
    ] = None,
    mean: Annotated[_Colour | None, _encoder("R G B", "For pixels from 0 to 1.")] = None,
    std: Annotated[_Colour | None, _encoder("R G B", "For pixels from 0 to 1.")] = None,
    encoder_output: Annotated[str | None, _encoder("NAME", "Of an ONNX encoder.")] = None,
    precision: Annotated[
        options.Precision | None,
        Option(
            help=f"Default: {_DEFAULTS}. For `edge` on a CPU, the fastest that it has.",
            rich_help_panel=_PRECISION,
        ),
    ] = None,
    keep_fp32: Annotated[
        list[str] | None,
        Option(metavar="GRAPH ...", help="Graphs to leave in FP32.", rich_help_panel=_PRECISION),
    ] = None,
    samples: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Your images, to take 8-bit ranges from or to seek FP16 overflow on.",
            rich_help_panel=_PRECISION,
        ),
    ] = None,
    max_batch: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Take at most N images at once, for smaller engines."),
    ] = None,
    random_weights: Annotated[
        bool,
        Option(
            "--random-weights",
            help="Build the models that you do not name with random weights, for timing.",
        ),
    ] = False,
    tensorrt: options.TensorRT = "auto",
    gpu: options.Gpu = None,
    *,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Turn a recipe's models into a bundle, checking each graph against its original."""
    from onesdaug.bundle.recipe import Role, load_recipe, models_named_in
    from onesdaug.export.job import choose_random_models, export_bundle

    chosen = load_recipe(recipe).replace(
        encoder={
            "model": encoder,
            "resize": resize,
            "crop": crop,
            "mean": mean,
            "std": std,
            "output": encoder_output,
            "fit": fit,
            "text_tower": names,
            "small_network": small_network,
        },
        generator={
            "model": generator,
            "config": generator_config,
            "size": size,
            "prompt": prompt,
            "attention": attention,
            "upsampling": upsampling,
            "feature_reuse": feature_reuse,
            "tiled_vae": tiled_vae,
        },
        adapter={
            "model": adapter,
            "weights": adapter_weights,
            "image_encoder": str(image_encoder.expanduser().absolute()) if image_encoder else None,
        },
        upscaler={"model": upscaler},
        vae={"model": vae},
        lora={"model": lora},
        defaults={"reuse_interval": 1 if feature_reuse is False else None},
    )
    flags: dict[Role, object] = {
        "encoder": encoder,
        "generator": generator,
        "adapter": adapter or adapter_weights or image_encoder,
        "upscaler": upscaler,
        "vae": vae,
        "lora": lora,
    }
    named = models_named_in(recipe) | {role for role, given in flags.items() if given}
    made = export_bundle(
        chosen,
        target,
        bundle,
        precision=precision,
        keep_fp32=keep_fp32 or (),
        samples=samples,
        reader=reader,
        max_batch=max_batch,
        random=choose_random_models(chosen, named) if random_weights else (),
        tensorrt=tensorrt,
        gpu=gpu,
    )
    _show_bundle(made, as_json)


def build(
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    tensorrt: options.TensorRT = "auto",
    gpu: options.Gpu = None,
    as_json: options.AsJson = False,
) -> None:
    """Build a bundle's TensorRT engines for this machine, from its ONNX files and without torch."""
    from onesdaug.engines.build import build_bundle

    built = build_bundle(bundle, tensorrt, gpu)
    _show_bundle(built, as_json)


def _show_bundle(bundle: Bundle, as_json: bool) -> None:
    manifest = bundle.manifest
    if as_json:
        show_json({"bundle": str(bundle.folder), "manifest": manifest.model_dump(mode="json")})
        return
    show(f"The {manifest.target} bundle is in {bundle.folder}: {', '.join(manifest.graphs)}.")
    if any(graph.precision == "bf16" for graph in manifest.graphs.values()):
        show("It runs in BF16 or FP16 on a processor that is faster in them, and else in FP32.")
    if manifest.random_graphs:
        show(f"These graphs are random, for timing only: {', '.join(manifest.random_graphs)}.")
    if needed := manifest.engine_bytes:
        show(
            f"By the builder's figures, the engines take {needed / 2**20:,.0f} MiB of GPU memory "
            f"at their largest batch, which is {bundle.max_batch}."
        )
    if manifest.engines:
        show("Each engine is checked against its original model when it first loads on a GPU.")
