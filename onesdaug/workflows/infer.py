"""Classifying the queries of one episode file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from onesdaug.bundle import Bundle
from onesdaug.bundle.settings import Settings
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.names import encode_names
from onesdaug.fewshot.predictor import Predictor, describe
from onesdaug.fewshot.results import EpisodeResult
from onesdaug.fewshot.support import NamedExamples
from onesdaug.inputs.decoding import load_image
from onesdaug.inputs.episodes import Episode, EpisodeImage, list_episode
from onesdaug.inputs.options import DEFAULTS, ReadOptions
from onesdaug.inputs.reading import read_beforehand
from onesdaug.progress import SILENT, Progress
from onesdaug.runtime.chain import Chain, PreparedImage, prepare
from onesdaug.workflows.running import RunOptions

OnViews = Callable[[EpisodeImage, Sequence[np.ndarray]], None]
"""A callback that is given the generated pictures of each image that gets any, support first."""


def infer(
    path: Path,
    bundle: Bundle,
    settings: Settings,
    run: RunOptions,
    progress: Progress = SILENT,
    on_views: OnViews | None = None,
    how: ReadOptions = DEFAULTS,
) -> EpisodeResult:
    """Fit a head to the support of the episode at `path`, and classify its queries."""
    bundle.check_trained(settings)
    episode = list_episode(path, how)

    def read(image: EpisodeImage) -> PreparedImage:
        return prepare(bundle, load_image(image.path, how.bit_depth), settings)

    with (
        read_beforehand(episode.support + episode.queries, read, progress) as (_, images),
        run.open_chain(bundle, progress) as chain,
    ):
        about, answers = describe(chain, settings), []
        predictor = _fit(chain, episode, images, settings, progress, on_views)
        about["fit"] = predictor.fit.model_dump()
        predictions = predictor.predict(chain, images, keep_pictures=on_views is not None)
        for done, query in enumerate(episode.queries):
            progress.update("classifying the queries", done, len(episode.queries))
            prediction = next(predictions)
            answers.append((query, replace(prediction, pictures=())))
            if on_views and prediction.pictures:
                on_views(query, prediction.pictures)
        return EpisodeResult(episode, chain.run_info, settings, about, predictor.fit, answers)


def _fit(
    chain: Chain,
    episode: Episode,
    images: Iterator[PreparedImage],
    settings: Settings,
    progress: Progress,
    on_views: OnViews | None,
) -> Predictor:
    """Take the support's images from the start of `images`, and fit the head to them."""
    head, support = head_of(chain.bundle, settings), []
    needed = [] if head.own_classes else episode.support
    for _ in episode.support[len(needed) :]:
        next(images)
    keep = on_views is not None
    embeddings = chain.embed(islice(images, len(needed)), settings, keep_pictures=keep)
    for done, example in enumerate(needed):
        progress.update("preparing the support", done, len(episode.support))
        embedding = next(embeddings)
        support.append(embedding.features)
        if on_views and embedding.pictures:
            on_views(example, embedding.pictures)
    features = np.reshape(support, (-1, 1 + settings.views, chain.bundle.width))
    names = {}
    if head.uses_names and settings.names and chain.bundle.reads_names:
        vectors = encode_names(chain, episode.classes, progress)
        names = dict(zip(episode.classes, vectors, strict=True))
    labels, files = [str(one.label) for one in needed], [one.path.name for one in needed]
    classes = [str(one.label) for one in episode.support]
    return Predictor(head, settings, NamedExamples(features, labels, files, classes, names))
