"""`onesdaug adapt`."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import adapt_options, options
from onesdaug.cli.display import progress_display, quieten_model_libraries, show, show_json
from onesdaug.cli.running import open_chain, show_caveat
from onesdaug.cli.settings import Changes, grouped_options, settings_options
from onesdaug.errors import InputError, OnesdaugError, explain, require
from onesdaug.progress import Progress

if TYPE_CHECKING:
    from onesdaug.runtime.episodes import Episode

_SHOWN = 10
"""Pool images of each class, in the report."""


@settings_options("views", "noise", "guidance", "original_weight", default="no views")
@grouped_options("training", adapt_options.OPTIONS, adapt_options.PANEL)
def adapt(
    episode: Annotated[Path, Argument(help="An episode file, a folder per class, or a CSV.")],
    out: Annotated[Path, Option(metavar="DIR", help="The new bundle's folder.")],
    pool: adapt_options.Pool = None,
    encoder: Annotated[
        str | None, Option(metavar="SPEC", help="As for export. Default: that of --bundle.")
    ] = None,
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    target: Annotated[
        options.Target | None, Option(help="Default: that of --bundle if it is used, else cpu.")
    ] = None,
    method: Annotated[
        adapt_options.Method, Option(help="The last two are for comparison.")
    ] = "hallucinate",
    keep_pool: Annotated[
        bool, Option("--keep-pool", help="Also train a head for the pool's own classes.")
    ] = False,
    device: adapt_options.Device = "auto",
    seed: Annotated[int, Option(help="Seeds the head, the batches and the views.")] = 0,
    backend: options.Backend = None,
    tensorrt: options.TensorRT = "auto",
    *,
    training: Changes,
    changes: Changes,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune an encoder for one set of classes, and export it with its head."""
    import numpy as np

    from onesdaug import workspace
    from onesdaug.bundle import MANIFEST, Bundle
    from onesdaug.cli.adapt_report import write_report
    from onesdaug.engines.build import find_builder
    from onesdaug.recipe import EncoderRecipe, load_recipe
    from onesdaug.train.adapt.plan import Pool, load_pool, make_plan

    plan = make_plan(method=method, keep_pool=keep_pool, seed=seed, **training)
    if pool is None and plan.pool_count:
        raise InputError(f"--method {method} needs other images to learn from. Give --pool DIR.")
    if not changes.get("views") and changes.keys() - {"views"}:
        raise InputError("Those settings shape generated views, and there are none. Add --views.")
    if not (encoder or (bundle / MANIFEST).exists()):
        raise InputError("There is nothing to adapt. Give --encoder, or a --bundle that has one.")
    if (out / MANIFEST).exists() and not (out / workspace.ADAPTED).exists():
        raise InputError(f"{out} holds a bundle that `adapt` did not make. Give another --out.")
    source = Bundle.open(bundle) if changes.get("views") or not encoder else None
    settings = source.generating(seed=seed, **changes) if source and changes.get("views") else None
    target = target or (source.manifest.target if source else "cpu")
    builder = find_builder(tensorrt) if target == "trt" else None
    require("export", "Adapting")
    require("logistic", "Adapting")
    require("cpu", "Checking the exported graph")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As in `train`.
    with progress_display() as progress:
        loaded = _load(episode, progress)
        others = load_pool(pool, plan) if pool and plan.pool_count else Pool([])
        progress.update("starting torch")
        quieten_model_libraries()
        from onesdaug.export.pipeline import export
        from onesdaug.train.adapt import findings
        from onesdaug.train.adapt.adaptation import Adapter, encoder_of, load_trainable
        from onesdaug.train.adapt.batches import Support
        from onesdaug.train.adapt.inputs import Generator, pictures_of
        from onesdaug.train.fewshot.loop import choose_device

        place = choose_device(device, progress)
        if encoder:
            start = load_trainable(EncoderRecipe(model=encoder))
        else:
            assert source is not None
            start = encoder_of(source)
        adapter, weights = Adapter(start, others, place, progress), out / workspace.ADAPTED
        numbers = {name: number for number, name in enumerate(loaded.classes)}
        with workspace.editing(out):
            with ExitStack() as stack:  # The generator leaves the GPU before training needs it.
                generator = None
                if source and settings:
                    chain = stack.enter_context(open_chain(source, backend, None, False, progress))
                    generator = Generator(chain, settings)
                progress.update("preparing the support")
                paths = [example.path for example in loaded.support]
                pictures = pictures_of(paths, start.pixels.preprocessing, generator)
            labels = np.array([numbers[str(example.label)] for example in loaded.support])
            support = Support(pictures, labels, settings.original_weight if settings else 1.0)
            outcome = adapter.adapt(support, plan)
            findings.package(adapter, outcome, support, loaded.classes).save(weights)
            best = findings.highest(adapter, outcome, _SHOWN) if others.paths else None
            known = [query for query in loaded.queries if query.label is not None]
            truth = np.array([numbers[str(query.label)] for query in known])
            before, after = (
                findings.accuracies(adapter, outcome, [query.path for query in known], truth)
                if known
                else (None, None)
            )
            lines = [
                f"Adapted to {len(numbers)} classes on {place.type}: {plan.method}, {plan.steps} "
                f"steps, {len(others.paths):,} pool images, {pictures.shape[1] - 1} views."
            ]
            if known:
                lines.append(
                    f"Accuracy on {len(known)} labelled queries: {after:.1f}% adapted, "
                    f"{before:.1f}% frozen with a logistic head."
                )
            write_report(out / workspace.REPORT, loaded, best, lines)
        recipe = load_recipe("paper").model_copy(update={"name": "adapted"})
        recipe = recipe.replace(encoder={"model": str(weights)}, generator={"model": "none"})
        try:
            export(recipe, target, out, builder=builder, progress=progress)
        except (OnesdaugError, OSError, MemoryError) as error:
            raise OnesdaugError(
                f"{explain(error)}\nThe adapted weights are kept. To export them: onesdaug export "
                f"--target {target} --generator none --encoder {weights} --bundle {out}"
            ) from error

    if as_json:
        top = {
            name: [{"image": str(path), "score": score} for path, score in images]
            for name, images in zip(loaded.classes, best or [], strict=False)
        }
        show_json(
            {
                "bundle": str(out),
                "target": target,
                "device": place.type,
                "classes": loaded.classes,
                "plan": plan.model_dump(),
                "accuracy": after,
                "frozen_accuracy": before,
                "losses": outcome.losses,
                "highest": top,
            }
        )
    else:
        show("\n".join([*lines, f"Report: {out / workspace.REPORT}"]))
        show(f"The {target} bundle is in {out}. Run it with: onesdaug classify {out} PATH")
    if source:
        show_caveat(source)


def _load(path: Path, progress: Progress) -> Episode:
    from onesdaug.runtime.datasets import load_dataset
    from onesdaug.runtime.episodes import load_episode, of_dataset

    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv"):
        return of_dataset(load_dataset(path), progress)
    return load_episode(path, progress, needs_queries=False)
