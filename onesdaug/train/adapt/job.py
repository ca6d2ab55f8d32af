"""Fine-tuning an encoder for one set of classes, and exporting it with its head."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onesdaug import progress
from onesdaug.bundle import Bundle, workspace
from onesdaug.bundle.manifest import MANIFEST, Target
from onesdaug.bundle.recipe import EncoderRecipe, load_recipe
from onesdaug.engines.build import Builder, Flavour, find_builder
from onesdaug.errors import InputError, require
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.episodes import Episode, is_episode, load_episode, of_dataset
from onesdaug.inputs.reader import DEFAULT_READER, Reader
from onesdaug.models.torch_setup import prefer_huge_pages, start_torch
from onesdaug.reports.html import write_page
from onesdaug.runtime.shared import DeviceOptions
from onesdaug.train.adapt.findings import ENOUGH_QUERIES, Verdict
from onesdaug.train.adapt.plan import AdaptationPlan, Pool, load_pool
from onesdaug.train.output import check_own_folder, keeping_weights

_SHOWN = 10
"""The number of pool images that the report shows for each class."""


@dataclass(frozen=True)
class AdaptationResult:
    """What one adaptation did, and how well the result classifies the episode's queries."""

    out: Path
    source: Bundle | None
    """The bundle that gave the encoder or the views, if one did."""
    target: Target
    device: str
    plan: AdaptationPlan
    episode: Episode
    pool_images: int
    views: int
    losses: list[dict[str, float]]
    highest: dict[str, list[tuple[Path, float]]]
    """By class, the pool images to which the teacher gives it the most probability."""
    verdict: Verdict

    def summary(self) -> list[str]:
        """Return the result as a few sentences."""
        lines = [
            f"Adapted to {len(self.episode.classes)} classes on {self.device}: {self.plan.method}, "
            f"{self.plan.steps} steps, {self.pool_images:,} pool images, {self.views} views."
        ]
        found = self.verdict
        if found.queries:
            lines.append(
                f"Accuracy on {found.queries} labelled queries: {found.accuracy:.1f}% adapted, "
                f"{found.frozen_accuracy:.1f}% frozen with a logistic head."
            )
        if found.agreement is not None:
            lines.append(
                f"It agrees with the frozen encoder on {found.agreement:.1f}% of the clearer half "
                f"of {found.held_out_images} pool images that it was not trained on."
            )
        return lines

    def document(self) -> dict[str, object]:
        """Return the JSON document of `onesdaug adapt`."""
        return {
            "bundle": str(self.out),
            "target": self.target,
            "device": self.device,
            "classes": self.episode.classes,
            "plan": self.plan.model_dump(),
            "encoder": "frozen" if self.verdict.harm else "adapted",
            "accuracy": self.verdict.accuracy,
            "frozen_accuracy": self.verdict.frozen_accuracy,
            "agreement": self.verdict.agreement,
            "held_out_images": self.verdict.held_out_images,
            "warning": self.verdict.warning(self.plan),
            "losses": self.losses,
            "highest": {
                name: [{"image": str(path), "score": score} for path, score in images]
                for name, images in self.highest.items()
            },
        }


def adapt_and_export(
    examples: Path,
    out: Path,
    plan: AdaptationPlan,
    *,
    pool: Path | None,
    encoder: str | None,
    bundle_folder: Path,
    changes: Mapping[str, object],
    reader: Reader = DEFAULT_READER,
    target: Target | None = None,
    device: str = "auto",
    run: DeviceOptions,
    tensorrt: Flavour = "auto",
) -> AdaptationResult:
    """Adapt `encoder`, or the bundle's, to `examples`. Write its bundle and report in `out`.

    If `changes` asks for views, the bundle's generator makes them for the examples.
    """
    if pool is None and plan.pool_count:
        raise InputError(
            f"--method {plan.method} needs other images to learn from. Give --pool DIR."
        )
    source = _open_source(bundle_folder, encoder, changes, out)
    generates = source and changes.get("views")
    settings = source.generating(seed=plan.seed, **changes) if source and generates else None
    target = target or (source.manifest.target if source else "cpu")
    builder = find_builder(tensorrt) if target == "trt" else None
    require("export", "Adapting")
    require("logistic", "Adapting")
    require("cpu", "Checking the exported graph")
    episode = _load(examples, reader)
    others = load_pool(pool, plan, reader) if pool and plan.pool_count else Pool([], reader=reader)
    numbers = {name: number for number, name in enumerate(episode.classes)}
    known = [(one.path, numbers[one.label]) for one in episode.queries if one.label is not None]
    held_out: list[Path] = []
    if len(known) < ENOUGH_QUERIES:
        others, held_out = others.holding_out()
    prefer_huge_pages()
    start_torch()
    from onesdaug.train.adapt import findings
    from onesdaug.train.adapt.batches import LoadedGenerator, Support, pictures_of
    from onesdaug.train.adapt.fine_tuner import FineTuner, encoder_of, load_trainable
    from onesdaug.train.loop import choose_device

    place = choose_device(device)
    if encoder:
        start = load_trainable(EncoderRecipe(model=encoder).with_default_fit())
    else:
        assert source is not None
        start = encoder_of(source)
    tuner = FineTuner(start, others, place)
    with workspace.editing(out):
        with ExitStack() as stack:  # The generator leaves the GPU before training needs it.
            generator = None
            if source and settings:
                chain = stack.enter_context(run.open(source))
                generator = LoadedGenerator(chain, settings)
            progress.update("preparing the support")
            paths = [example.path for example in episode.support]
            pictures = pictures_of(paths, start.pixels.preprocessing, generator, reader)
        labels = np.array([numbers[str(example.label)] for example in episode.support])
        support = Support(pictures, labels, settings.original_weight if settings else 1.0)
        tuned = tuner.adapt(support, plan)
        highest = findings.highest(tuner, tuned, _SHOWN) if others.paths else []
        verdict = findings.judge(tuner, tuned, support, known, held_out)
        package = findings.package_frozen if verdict.harm else findings.package
        package(tuner, tuned, support, episode.classes).save(out / workspace.ADAPTED)
        result = AdaptationResult(
            out=out,
            source=source,
            target=target,
            device=place.type,
            plan=plan,
            episode=episode,
            pool_images=len(others.paths),
            views=pictures.shape[1] - 1,
            losses=tuned.losses,
            highest=dict(zip(episode.classes, highest, strict=False)),
            verdict=verdict,
        )
        _write_report(result)
    _export(out, target, builder)
    return result


def _open_source(
    folder: Path, encoder: str | None, changes: Mapping[str, object], out: Path
) -> Bundle | None:
    """Check the options that say what to adapt, and open the bundle if it is needed."""
    if not changes.get("views") and changes.keys() - {"views"}:
        raise InputError(
            "--noise, --guidance and --original-weight apply only to generated views. Add --views, "
            "or leave them out."
        )
    if not (encoder or (folder / MANIFEST).exists()):
        raise InputError("There is nothing to adapt. Give --encoder, or a --bundle that has one.")
    check_own_folder(out, workspace.ADAPTED, "adapt")
    return Bundle.open(folder) if changes.get("views") or not encoder else None


def _load(path: Path, reader: Reader) -> Episode:
    if is_episode(path):
        return load_episode(path, reader, needs_queries=False)
    return of_dataset(load_dataset(path, None, reader))


def _write_report(result: AdaptationResult) -> None:
    examples: dict[str, list[Path]] = {name: [] for name in result.episode.classes}
    for example in result.episode.support:
        examples[str(example.label)].append(example.path)
    summary = [*result.summary(), *filter(None, [result.verdict.warning(result.plan)])]
    page = {"summary": summary, "examples": examples, "highest": result.highest}
    write_page(result.out / workspace.REPORT, "adaptation.html", result.episode.reader, **page)


def _export(out: Path, target: Target, builder: Builder | None) -> None:
    """Export the adapted weights in `out`. If that fails, say how to finish without training."""
    from onesdaug.export.pipeline import export

    weights = out / workspace.ADAPTED
    recipe = load_recipe("paper").model_copy(update={"name": "adapted"})
    recipe = recipe.replace(encoder={"model": str(weights)}, generator={"model": "none"})
    command = f"onesdaug export --target {target} --generator none --encoder {weights}"
    with keeping_weights(f"The adapted weights are kept. To export them: {command} --bundle {out}"):
        export(recipe, target, out, builder=builder)
