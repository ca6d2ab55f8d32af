"""The part of `distill` that needs torch: from a running teacher to the student's saved weights."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from onesdaug.bundle import workspace
from onesdaug.bundle.caveats import caveat
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.errors import InputError
from onesdaug.evaluation.teaching import Contestant, RunningBundle
from onesdaug.fewshot.heads import head_of
from onesdaug.fewshot.heads.feat import FeatHead
from onesdaug.fewshot.heads.prototype import PrototypeHead
from onesdaug.files import key_of, remove
from onesdaug.inputs.decoding import ImageFile, check_images
from onesdaug.models.adapted import AdaptedEncoder, AdaptedMetadata, TeacherRecord, teacher_of
from onesdaug.models.encoders import Encoder, find_encoder
from onesdaug.models.lookup import find_models
from onesdaug.progress import SILENT, Progress
from onesdaug.train.adapt.adaptation import FineTuner, load_trainable
from onesdaug.train.adapt.plan import Pool
from onesdaug.train.distill import student
from onesdaug.train.distill.agreement import TeacherClusters
from onesdaug.train.distill.plan import DistillationPlan
from onesdaug.train.distill.regression import fit_projection
from onesdaug.train.loop import Trainer, choose_device
from onesdaug.train.runs import open_run

TEACHING_VERSION = 1
"""Part of a student's key. Raise it when a change to `train/distill` changes the weights."""


class Lesson:
    """A teacher, and the encoder that its student starts from."""

    def __init__(
        self, teacher: RunningBundle, plan: DistillationPlan, device: str, progress: Progress
    ) -> None:
        self._teacher, self._plan, self._progress = teacher, plan, progress
        self._bundle, self._device = teacher.workers.bundle, choose_device(device, progress)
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
        models = find_models(wanted, SILENT, random=manifest.random_models)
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

    def untaught(self, paths: Sequence[Path]) -> Contestant:
        """Return the student's encoder as it is before `teach`, to compare the result with."""
        self._progress.update("encoding the validation images")
        head = head_of(self._bundle, self._teacher.settings)
        if isinstance(head, FeatHead) and not self._own_encoder:  # Its weights are for one encoder.
            head = PrototypeHead(head.metric)
        features = student.features_of(self._plain, paths, self._device, self._teacher.bit_depth)
        tflop = self._bundle.manifest.graphs["encode"].tflop if self._own_encoder else None
        return Contestant("plain encoder", head, features[:, None], tflop=tflop)

    def teach(self, training: list[Path], held_out: list[Path], out: Path) -> TeacherRecord:
        """Write the student's weights in `out`, unless the same lesson has written them already."""
        teacher, plan, progress, depth = (
            self._teacher,
            self._plan,
            self._progress,
            self._teacher.bit_depth,
        )
        key, file = self._key([*training, *held_out]), out / workspace.DISTILLED
        if file.exists() and (record := teacher_of(file)) and record.key == key:
            progress.note("The student has been trained with these options already.")
            return record
        check_images([*training, *held_out], depth, progress)
        self._estimate(training, held_out)
        targets = teacher.targets([*training, *held_out], progress)
        taught_on = student.TrainingImages(training, targets[: len(training)], depth)
        clusters = TeacherClusters(targets[len(training) :])

        def agreement(encoder: Encoder) -> float:
            return clusters.agreement(student.features_of(encoder, held_out, self._device, depth))

        before = agreement(self._plain)
        frozen = FineTuner(self._start, Pool(training), self._device, progress, depth).pool_features
        layer = fit_projection(frozen, taught_on.targets, same_space=self._own_encoder)
        taught, folder = student.projected(self._start, *layer), out / "cache" / "training" / key
        if plan.into == "encoder":
            phase = student.FeatureRegression(
                taught, plan, taught_on, agreement, teacher.settings.seed
            )
            with open_run(folder, {"key": key}) as run:
                run.save()
                Trainer(run, self._device, progress).finish(phase)
            phase.eval()
        record = self._record(key, before, agreement(taught))
        pixels, encode = taught.pixels, self._bundle.manifest.graphs["encode"]
        about = AdaptedMetadata(
            blueprint=taught.blueprint,
            preprocessing=pixels.preprocessing,
            mean=tuple(pixels.mean),
            std=tuple(pixels.std),
            classes={},
            teacher=record,
        )
        feat = {} if encode.classes else self._bundle.head_weights()
        AdaptedEncoder(about, taught.network, feat).save(file)
        remove(folder.parent)
        return record

    def _key(self, paths: Sequence[Path]) -> str:
        teacher, bundle, images = self._teacher, self._bundle, ""
        for done, path in enumerate(paths):
            self._progress.update("reading the pool", done, len(paths))
            images = key_of(images, ImageFile.at(path, teacher.bit_depth).digest.hex())
        settings = teacher.settings
        merged = [settings.views, settings.original_weight, settings.head == "prototype"]
        models = [bundle.encoder_key, bundle.generator_key, self._digest]
        plan = self._plan.model_dump(exclude={"encoder"})
        return key_of(TEACHING_VERSION, models, settings.of_views, merged, plan, images)

    def _estimate(self, training: list[Path], held_out: list[Path]) -> None:
        """Time a little of each stage, and say how long the whole should take."""
        self._progress.update("timing a few images")
        plan, depth = self._plan, self._teacher.bit_depth
        teaching = self._teacher.seconds_for([*training, *held_out])
        began, some = time.monotonic(), training[:8]
        student.features_of(self._start, some, self._device, depth)
        epochs = plan.epochs_for(len(training)) * (plan.into == "encoder")
        encoded = len(training) + (2 + epochs) * len(held_out)
        learning = (time.monotonic() - began) / len(some) * encoded
        how = "one regression"
        if epochs:
            learning += student.seconds_to_train(self._start, plan, training, self._device, depth)
            precision = "BF16" if student.has_bf16(self._device) else "FP32"
            how = f"{epochs} epoch{'s' * (epochs > 1)} on {self._device.type} in {precision}"
        self._progress.note(
            f"Expect about {_duration(teaching + learning)}: {_duration(teaching)} for the teacher "
            f"on {len(training) + len(held_out):,} images, and {_duration(learning)} for {how}. "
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
