"""`onesdaug train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onesdaug import progress
from onesdaug.cli import groups, options, panels
from onesdaug.cli.display import show, show_json
from onesdaug.errors import InputError, require
from onesdaug.models.torch_setup import prefer_huge_pages

_PRETRAINING = {
    "pretrain_epochs": (int, "Passes over the images. Default: 100."),
    "pretrain_rate": (float, "Default: 0.001 for adam, 0.1 for sgd."),
    "batch_size": (int, "Default: 16 for convnet, else 128."),
    "augment": (Literal["full", "light", "none"], "Default: full. `light` suits short runs."),
}
_SKD = {
    "skd": (bool, "Use both of its stages, and no episodes unless asked."),
    "rotation_weight": (float, "In pretraining. With --skd: 2."),
    "distill_epochs": (int, "After pretraining. With --skd: 8."),
    "distill_rate": (float, "Default: 0.01 of the pretraining rate."),
}
_EPISODES = {
    "epochs": (int, "Default: 200."),
    "episodes": (int, "In an epoch. Default: 100."),
    "rate": (float, "Default: 0.0001, or 0.0002 for feat."),
    "decay": (float, "Scales the rate. Default: 0.2, or 0.5."),
    "decay_every": (int, "Epochs between decays: 20 or 40."),
    "temperature": (float, "Default: 1, or 64 for feat."),
    "auxiliary_temperature": (float, "Of FEAT's second loss."),
    "auxiliary_weight": (float, "Of FEAT's second loss."),
}


@groups.grouped_options("episodic", _EPISODES, panels.EPISODES)
@groups.grouped_options("skd_stage", _SKD, "Self-distillation with a rotation loss (SKD)")
@groups.grouped_options("pretraining", _PRETRAINING, "Pretraining, as a classifier")
@groups.read_options(*groups.DATASETS)
def train(
    dataset: Annotated[
        Path, Argument(help="A folder per class, a CSV, or a folder of `train` and `val` splits.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The run's folder.")] = Path("onesdaug-train"),
    arch: Annotated[Literal["convnet", "resnet12"], Option(help="The network.")] = "convnet",
    head: Annotated[Literal["protonet", "feat"], Option(help="The head.")] = "protonet",
    size: Annotated[int | None, Option(help="The images' side in pixels. Default: 84.")] = None,
    validation: Annotated[
        Path | None, Option(help="Other classes. Default: `val`, or a fifth of the classes.")
    ] = None,
    images: options.Images = None,
    per_class: options.PerClass = None,
    init: Annotated[
        Path | None, Option(metavar="FILE", help="Start episodes from this checkpoint.")
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="`auto` takes a GPU if there is one.")
    ] = "auto",
    optimizer: Annotated[
        Literal["adam", "sgd"] | None, Option(help="Default: adam for convnet, else sgd.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the weights and the batches.")] = 0,
    way: options.Way = 5,
    shot: options.Shot = 1,
    queries: options.Queries = 15,
    *,
    pretraining: groups.Changes,
    skd_stage: groups.Changes,
    episodic: groups.Changes,
    reader: groups.Reader,
    as_json: options.AsJson = False,
) -> None:
    """Train an encoder on your base classes. Run it again to resume."""
    from onesdaug.train.pretraining.plan import load_splits, make_plan

    if init and pretraining.get("pretrain_epochs"):
        raise InputError("--init takes the place of pretraining. Leave out --pretrain-epochs.")
    if init and size:
        raise InputError("A checkpoint keeps the size that it was trained at. Leave out --size.")
    given = pretraining | skd_stage | episodic
    given.update(way=way, shot=shot, queries=queries)
    if init:
        given["pretrain_epochs"] = 0
    plan = make_plan(arch, head, size=size, optimizer=optimizer, seed=seed, **given)
    base, held = load_splits(dataset, validation, images, plan, per_class, reader)
    require("export", "Training")
    prefer_huge_pages()
    progress.update("starting torch")
    from onesdaug.train.pretraining.training import train as run_training

    trained = run_training(plan, base, held, out, init=init, device=device)
    if as_json:
        found = vars(trained) | {"checkpoint": str(trained.checkpoint)}
        show_json(found | {"plan": plan.model_dump(), "validation_classes": list(held.classes)})
        return
    show(f"The best {way}-way {shot}-shot validation accuracy is {trained.accuracy:.2f}%.")
    show(f"Export it with: onesdaug export --target trt --encoder {trained.checkpoint}")
