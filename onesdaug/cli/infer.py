"""`onesdaug infer`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onesdaug.cli import options
from onesdaug.cli.display import progress_display, show, show_json, show_table, show_warning
from onesdaug.errors import InputError

if TYPE_CHECKING:
    from onesdaug.runtime.classify import Result


def infer(
    episode: Annotated[Path, Argument(help="A JSON file of support images and queries.")],
    bundle: options.BundleFolder = options.DEFAULT_BUNDLE,
    backend: options.Backend = None,
    compile: options.Compile = False,
    batch_size: options.BatchSize = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page of each image and its views.")
    ] = None,
    tuned: Annotated[bool, Option(help="Start from what `onesdaug tune` saved, if it did.")] = True,
    views: options.Views = None,
    noise: options.Noise = None,
    noise_map: options.NoiseMap = None,
    schedule_steps: options.ScheduleSteps = None,
    sampler: options.Sampler = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    guided_share: options.GuidedShare = None,
    reuse_interval: options.ReuseInterval = None,
    gate: options.Gate = None,
    adapter_scale: options.AdapterScale = None,
    shape_tweak: options.ShapeTweak = None,
    original_weight: options.OriginalWeight = None,
    metric: options.Metric = None,
    temperature: options.Temperature = None,
    seed: options.Seed = None,
    as_json: options.AsJson = False,
) -> None:
    """Classify the queries of an episode."""
    from onesdaug.bundle import Bundle
    from onesdaug.cli.report import Report, caveat, summary
    from onesdaug.runtime.chain import Chain
    from onesdaug.runtime.classify import classify
    from onesdaug.runtime.episodes import load_episode
    from onesdaug.runtime.tuned import tuned_settings

    if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise InputError(f"--report needs a file name that ends in .html (got {report}).")
    opened = Bundle.open(bundle)
    with progress_display() as progress:
        start = tuned_settings(opened, progress) if tuned else {}
    settings = opened.settings(
        start,
        views=views,
        noise=noise,
        noise_map=noise_map,
        schedule_steps=schedule_steps,
        sampler=sampler,
        steps=steps,
        guidance=guidance,
        guided_share=guided_share,
        reuse_interval=reuse_interval,
        gate=gate,
        adapter_scale=adapter_scale,
        shape_tweak=shape_tweak,
        original_weight=original_weight,
        metric=metric,
        temperature=temperature,
        seed=seed,
    )
    loaded = load_episode(episode)
    warning = caveat(opened.manifest)
    if opened.manifest.weights == "random" and warning:  # Before a long run, and again after it.
        show_warning(warning)
    page = Report()
    with (
        progress_display() as progress,
        Chain(opened, backend, batch_size, progress, compile=compile) as chain,
    ):
        result = classify(chain, loaded, settings, progress, page.add_views if report else None)

    if as_json:
        show_json(_document(result))
    else:
        _show_predictions(result)
        show("\n" + "\n".join(summary(result)))
    if report:
        page.write(report, loaded, result, warning)
        if not as_json:
            show(f"Report: {report}")
    if warning:
        show_warning(warning)


def _document(result: Result) -> dict[str, object]:
    return {
        "backend": result.backend,
        "device": result.device,
        "weights": result.weights,
        "noise": result.settings.noise,
        "steps": result.steps,
        "seed": result.settings.seed,
        "settings": result.settings.model_dump(),
        "accuracy": result.accuracy,
        "plain_accuracy": result.plain_accuracy,
        "predictions": [
            {
                "image": prediction.query.name,
                "label": prediction.label,
                "scores": prediction.scores,
                "views": prediction.views,
                "margin": prediction.margin,
                "plain_label": prediction.plain_label,
                "true_label": prediction.query.label,
            }
            for prediction in result.predictions
        ],
    }


def _show_predictions(result: Result) -> None:
    def marked(answer: str, truth: str | None) -> str:
        return answer if truth in (None, answer) else f"{answer} (wrong)"

    found = result.predictions
    columns = {"image": [p.query.name for p in found]}
    if result.accuracy is not None:
        columns["true label"] = [p.query.label or "" for p in found]
    if result.settings.views:
        columns["without views"] = [marked(p.plain_label, p.query.label) for p in found]
    heading = "with views" if result.settings.views else "prediction"
    columns[heading] = [marked(p.label, p.query.label) for p in found]
    columns["score"] = [f"{p.scores[p.label]:.2f}" for p in found]
    if result.settings.views and result.settings.gate < 1:
        columns["views"] = [str(p.views) for p in found]
    show_table(list(columns), zip(*columns.values(), strict=True))
