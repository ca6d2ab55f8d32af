"""`onesdaug train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from onesdaug import progress
from onesdaug.cli import options, panels
from onesdaug.cli.display import show, show_json
from onesdaug.cli.groups import DATASETS, Reader, read_options
from onesdaug.errors import InputError, require
from onesdaug.models.torch_setup import prefer_huge_pages


def _first(help: str) -> object:
    return Option(help=help, rich_help_panel="Pretraining, as a classifier")


def _skd(help: str) -> object:
    return Option(help=help, rich_help_panel="Self-distillation with a rotation loss (SKD)")


def _second(help: str) -> object:
    return Option(help=help, rich_help_panel=panels.EPISODES)


@read_options(*DATASETS)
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
    pretrain_epochs: Annotated[int | None, _first("Passes over the images. Default: 100.")] = None,
    pretrain_rate: Annotated[float | None, _first("Default: 0.001 for adam, 0.1 for sgd.")] = None,
    batch_size: Annotated[int | None, _first("Default: 16 for convnet, else 128.")] = None,
    augment: Annotated[
        Literal["full", "light", "none"] | None, _first("Default: full. `light` suits short runs.")
    ] = None,
    skd: Annotated[bool, _skd("Use both of its stages, and no episodes unless asked.")] = False,
    rotation_weight: Annotated[float | None, _skd("In pretraining. With --skd: 2.")] = None,
    distill_epochs: Annotated[int | None, _skd("After pretraining. With --skd: 8.")] = None,
    distill_rate: Annotated[float | None, _skd("Default: 0.01 of the pretraining rate.")] = None,
    epochs: Annotated[int | None, _second("Default: 200.")] = None,
    episodes: Annotated[int | None, _second("In an epoch. Default: 100.")] = None,
    way: options.Way = 5,
    shot: options.Shot = 1,
    queries: options.Queries = 15,
    rate: Annotated[float | None, _second("Default: 0.0001, or 0.0002 for feat.")] = None,
    decay: Annotated[float | None, _second("Scales the rate. Default: 0.2, or 0.5.")] = None,
    decay_every: Annotated[int | None, _second("Epochs between decays: 20 or 40.")] = None,
    temperature: Annotated[float | None, _second("Default: 1, or 64 for feat.")] = None,
    auxiliary_temperature: Annotated[float | None, _second("Of FEAT's second loss.")] = None,
    auxiliary_weight: Annotated[float | None, _second("Of FEAT's second loss.")] = None,
    *,
    reader: Reader,
    as_json: options.AsJson = False,
) -> None:
    """Train an encoder on your base classes. Run it again to resume."""
    from onesdaug.train.pretraining.plan import load_splits, make_plan

    if init and pretrain_epochs:
        raise InputError("--init takes the place of pretraining. Leave out --pretrain-epochs.")
    if init and size:
        raise InputError("A checkpoint keeps the size that it was trained at. Leave out --size.")
    plan = make_plan(
        arch,
        head,
        skd=skd,
        size=size,
        rotation_weight=rotation_weight,
        distill_epochs=distill_epochs,
        distill_rate=distill_rate,
        optimizer=optimizer,
        seed=seed,
        pretrain_epochs=0 if init else pretrain_epochs,
        pretrain_rate=pretrain_rate,
        batch_size=batch_size,
        augment=augment,
        epochs=epochs,
        episodes=episodes,
        way=way,
        shot=shot,
        queries=queries,
        rate=rate,
        decay=decay,
        decay_every=decay_every,
        temperature=temperature,
        auxiliary_temperature=auxiliary_temperature,
        auxiliary_weight=auxiliary_weight,
    )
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
