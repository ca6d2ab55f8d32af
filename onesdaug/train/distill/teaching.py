"""The part of `distill` that needs torch: from a running teacher to the student's saved weights."""

from __future__ import annotations

import logging
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.vq import kmeans2

from onesdaug import progress
from onesdaug.bundle import workspace
from onesdaug.bundle.caveats import caveat
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.classifier.classifier import head_of
from onesdaug.errors import InputError
from onesdaug.fewshot.heads.prototype import FeatHead, PrototypeHead
from onesdaug.fewshot.vectors import unit
from onesdaug.files import key_of, remove
from onesdaug.inputs.images.decoding import ImageFile
from onesdaug.inputs.reader import Reader
from onesdaug.models.encoders.adapted import AdaptedEncoder, TeacherRecord, teacher_of
from onesdaug.models.encoders.lookup import find_encoder
from onesdaug.models.encoders.networks import Encoder
from onesdaug.models.lookup import find_models
from onesdaug.train.adapt.fine_tuner import FineTuner, load_trainable
from onesdaug.train.adapt.plan import Pool
from onesdaug.train.distill import student
from onesdaug.train.distill.plan import DistillationPlan
from onesdaug.train.distill.student import fit_projection
from onesdaug.train.distill.teacher import ComparedModel, RunningBundle
from onesdaug.train.loop import Trainer, choose_device, open_run

log = logging.getLogger(__name__)
TEACHING_VERSION = 1
"""Part of a student's key. Raise it when a change to `train/distill` changes the weights."""


class Distillation:
    """A teacher, and the encoder that its student starts from."""

    def __init__(
        self, teacher: RunningBundle, plan: DistillationPlan, device: str, reader: Reader
    ) -> None:
        self._teacher, self._plan, self._reader = teacher, plan, reader
        self._bundle, self._device = teacher.workers.bundle, choose_device(device)
        self._own_encoder = not (plan.encoder or plan.crop)
        manifest = self._bundle.manifest
        own = manifest.recipe.encoder
        progress.update("loading the student")
        if plan.encoder:
            recipe = EncoderRecipe(model=plan.encoder, crop=plan.crop, fit=own.fit)
            self._plain, self._digest = load_trainable(recipe), find_encoder(recipe).digest
            self._start = self._plain
            return
        resized = {"crop": plan.crop, "resize": None} if plan.crop else {}
        recipe = own.model_copy(update={"text_tower": False, **resized})
        wanted = manifest.recipe.model_copy(update={"encoder": recipe})
        self._bundle.refuse_random(["encode", *["condition"] * (plan.into == "map")])
        models = find_models(wanted, random=manifest.random_models)
        found, self._digest = models.digests(), models.encoder.digest
        for name in ("encoder", *["image_encoder"] * (plan.into == "map")):
            if found[name] != manifest.weight_digests.get(name):
                raise InputError(
                    f"The {name.replace('_', ' ')} that {self._bundle.folder} was exported from no "
                    "longer has the same weights. Export it again."
                )
        if not isinstance(encoder := models.encoder.load(), Encoder):
            raise InputError(
                f"{own.model} is an ONNX graph, which cannot be trained. Give the model that it "
                "came from as --encoder, with --into encoder."
            )
        self._plain = self._start = encoder
        if plan.into == "map" and models.generator:
            clip = models.generator.conditioner.image_encoder.load()
            self._start = student.with_conditioner(encoder, clip)

    def untaught(self, paths: Sequence[Path]) -> ComparedModel:
        """Return the student's encoder as it is before `teach`, to compare the result with."""
        progress.update("encoding the validation images")
        head = head_of(self._bundle, self._teacher.settings)
        if isinstance(head, FeatHead) and not self._own_encoder:  # Its weights are for one encoder.
            head = PrototypeHead(head.metric)
        features = student.features_of(self._plain, paths, self._device, self._reader)
        tflop = self._bundle.manifest.graphs["encode"].tflop if self._own_encoder else None
        return ComparedModel("plain encoder", head, features[:, None], tflop=tflop)

    def teach(self, training: list[Path], held_out: list[Path], out: Path) -> TeacherRecord:
        """Write the student's weights in `out`, unless the same run has written them already."""
        teacher, plan, reader = self._teacher, self._plan, self._reader
        files = reader.check([*training, *held_out])  # Every later step reuses these digests.
        key, file = self._key(files), out / workspace.DISTILLED
        if file.exists() and (record := teacher_of(file)) and record.key == key:
            log.info("The student has been trained with these options already.")
            return record
        self._estimate(files, training, held_out)
        targets = teacher.targets(files)
        taught_on = student.TrainingImages(training, targets[: len(training)], reader)
        clusters = TeacherClusters(targets[len(training) :])

        def agreement(encoder: Encoder) -> float:
            return clusters.agreement(student.features_of(encoder, held_out, self._device, reader))

        before = agreement(self._plain)
        frozen = FineTuner(self._start, Pool(training, reader=reader), self._device).pool_features
        layer = fit_projection(frozen, taught_on.targets, same_space=self._own_encoder)
        taught, folder = student.projected(self._start, *layer), out / "cache" / "training" / key
        if plan.into == "encoder":
            phase = student.FeatureRegression(
                taught, plan, taught_on, agreement, teacher.settings.seed
            )
            with open_run(folder, {"key": key}) as run:
                run.save()
                Trainer(run, self._device).finish(phase)
            phase.eval()
        record = self._record(key, before, agreement(taught))
        feat = {} if self._bundle.manifest.graphs["encode"].classes else self._bundle.head_weights()
        AdaptedEncoder.of(taught, feat, {}, record).save(file)
        remove(folder.parent)
        return record

    def _key(self, files: Sequence[ImageFile]) -> str:
        teacher, bundle, images = self._teacher, self._bundle, ""
        for file in files:
            images = key_of(images, file.digest.hex())
        settings = teacher.settings
        merged = [settings.views, settings.original_weight, settings.head == "prototype"]
        models = [bundle.encoder_key, bundle.generator_key, self._digest]
        plan = self._plan.model_dump(exclude={"encoder"})
        return key_of(TEACHING_VERSION, models, settings.of_views, merged, plan, images)

    def _estimate(self, files: list[ImageFile], training: list[Path], held_out: list[Path]) -> None:
        """Time a little of each stage, and say how long the whole should take."""
        progress.update("timing a few images")
        plan, reader = self._plan, self._reader
        teaching = self._teacher.seconds_for(files)
        began, some = time.monotonic(), training[:8]
        student.features_of(self._start, some, self._device, reader)
        epochs = plan.epochs_for(len(training)) * (plan.into == "encoder")
        encoded = len(training) + (2 + epochs) * len(held_out)
        learning = (time.monotonic() - began) / len(some) * encoded
        method = "one regression"
        if epochs:
            learning += student.seconds_to_train(self._start, plan, training, self._device, reader)
            precision = "BF16" if student.has_bf16(self._device) else "FP32"
            method = f"{epochs} epoch{'s' * (epochs > 1)} on {self._device.type} in {precision}"
        log.info(
            f"Expect about {_duration(teaching + learning)}: {_duration(teaching)} for the teacher "
            f"on {len(training) + len(held_out):,} images, and {_duration(learning)} for {method}. "
            "Export follows. If it is interrupted, the same command goes on from there."
        )

    def _record(self, key: str, before: float, after: float) -> TeacherRecord:
        manifest, text_model, text_digest = self._bundle.manifest, None, None
        model = manifest.recipe.encoder.model
        if self._bundle.reads_names:
            text_model, text_digest = model, manifest.weight_digests["encoder"]
            if Path(model).is_file() and (earlier := teacher_of(Path(model))):  # A student itself.
                text_model, text_digest = earlier.text_model, earlier.text_digest
        return TeacherRecord(
            key=key,
            caveat=caveat(manifest.model_copy(update={"random_graphs": ()})),
            temperature=self._teacher.settings.temperature,
            text_model=text_model,
            text_digest=text_digest,
            start_agreement=before,
            agreement=after,
        )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


_CLUSTERINGS, _EPISODES = 10, 100


class TeacherClusters:
    """Classes that k-means finds in a teacher's features, which stand in for labels.

    One-shot accuracy on them followed that on real classes more closely than did a comparison of
    distances or of nearest neighbours. It needs no common space, so it measures any encoder.
    """

    def __init__(self, features: np.ndarray) -> None:
        random, points = np.random.default_rng(0), _centred(features)
        count = max(2, math.isqrt(len(points)))
        self._episodes: list[tuple[np.ndarray, np.ndarray]] = []
        for _ in range(_CLUSTERINGS):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "One of the clusters is empty")
                _, labels = kmeans2(points, random.choice(points, count, replace=False))
            members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
            examples = np.column_stack([random.choice(rows, _EPISODES) for rows in members])
            self._episodes += [(labels, row) for row in examples]

    def agreement(self, features: np.ndarray) -> float:
        """Return the one-shot accuracy of another encoder's features of the images, in percent."""
        cosines = _centred(features) @ _centred(features).T
        shares = [
            np.delete(labels[examples[cosines[examples].argmax(0)]] == labels, examples).mean()
            for labels, examples in self._episodes
        ]
        return 100 * float(np.mean(shares))


def _centred(features: np.ndarray) -> np.ndarray:
    return unit(features - features.mean(0, np.float64))
