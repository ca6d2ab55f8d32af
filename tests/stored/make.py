"""Stores one file of each format, with what it answers: python -m tests.stored.make NAME

Run it when a format changes, under a new name. An archive that is here is never made again.
The models are random and as small as their classes allow.
"""

import json
import pickle
import shutil
import sys
import tarfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from fastapi.testclient import TestClient
from safetensors.numpy import load_file, save_file

from onesdaug import Classifier, load_bundle
from onesdaug.bundle import Bundle
from onesdaug.bundle.tuned import TunedSettings, models_key, save_tuned
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.models.diffusion.architectures import POCKET
from onesdaug.models.sources import ModelSource
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from onesdaug.teach.camera.opening import open_camera
from onesdaug.teach.routes import create_teaching_app
from onesdaug.train import pocket
from tests.stored.questions import answers
from tests.support.commands import run
from tests.support.datasets import write_garments, write_samples, write_stripes
from tests.support.pictures import garment
from tests.support.teaching import act
from tests.support.text_models import write_text_model
from tests.support.videos import scene, write_video

SMALL_NETWORK = "timm/mobilenetv3_small_100.lamb_in1k"
RECIPE = """version = 1
extends = "pocket"
[generator]
size = 16
[upscaler]
sizes = [4]
[defaults]
noise = 0.25
metric = "cosine"
temperature = 0.01
calibrate = true
"""
TINY = replace(
    POCKET,
    unet_config=POCKET.unet_config
    | {"block_out_channels": (4, 4), "cross_attention_dim": 4, "norm_num_groups": 2},
    vae_config=POCKET.vae_config
    | {"sample_size": 16, "block_out_channels": (4, 4), "norm_num_groups": 2},
    text_config=POCKET.text_config | {"hidden_size": 4, "intermediate_size": 4},
    vision_config=POCKET.vision_config
    | {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 8, "patch_size": 2, "projection_dim": 8},
    upscaler_config={"num_filters": 4, "num_blocks": 1},
)


def onesdaug(line):
    run(*line.split()).succeeded()


def coarse(weights):
    """Three values to a tensor, which compress to almost nothing."""
    for tensor in weights:
        if tensor.ndim == 4:
            tensor.data = tensor.sign() * (tensor.abs() > 1.7 * tensor.std()) * 2 * tensor.std()


def write_bundles():
    models, upscaler = Path("models"), TINY.upscaler()
    coarse(upscaler.parameters())
    pocket.write_generator(models, TINY, TINY.unet(), TINY.vae())
    pocket.write_adapter(models, TINY.adapter(), TINY.image_encoder())
    pocket.write_upscaler(models, upscaler)
    Path("recipe.toml").write_text(RECIPE)
    onesdaug(
        "export --target cpu --precision fp16 --recipe recipe.toml --bundle bundle --generator "
        "./models --adapter ./models --upscaler ./models --encoder ./models/models/image_encoder"
    )
    bundle = Bundle.open(Path("bundle"))
    about = {"dataset": "support", "device": "any", "budget_ms": 1}
    save_tuned(
        bundle, TunedSettings(models=models_key(bundle), settings=bundle.settings(seed=5), **about)
    )
    onesdaug("adapt support --pool support --keep-pool --bundle bundle --out adapted --steps 5")


def write_int8_bundle():
    write_samples(Path("base-samples"))
    onesdaug(
        "export --target openvino --precision int8 --generator none --encoder encoder.pth "
        "--samples base-samples --bundle int8"
    )
    assert Bundle.open(Path("int8")).manifest.graphs["encode"].precision == "int8"
    onesdaug("enroll support --out int8.zip --bundle int8")
    Enrolment.load(Path("int8.zip")).with_header(folders={}).save(Path("int8.zip"))


def write_edge_bundle():
    """With a text tower, and enrolments that hold all that one can."""
    write_text_model("Siglip", Path("base-siglip"))
    write_garments(Path("base-photos"), 3)
    small = load_file(ModelSource(SMALL_NETWORK, "encoder").file("model.safetensors"))
    simple = {n: np.resize(np.float32([0.01, 0.02, 0.04]), one.shape) for n, one in small.items()}
    save_file(simple, "base-small.safetensors")  # Such weights compress to almost nothing.
    onesdaug(
        "export --target cpu --recipe edge --encoder ./base-siglip --fit pad --bundle edge "
        "--small-network ./base-small.safetensors"
    )
    onesdaug("enroll base-photos --out named.zip --bundle edge --describe hat --describe coat=cape")
    onesdaug(
        "enroll base-photos --out edge.zip --bundle edge --unlabelled base-samples --validation "
        "base-samples --threshold auto --accept 0.5"
    )
    onesdaug("enroll base-photos/coat --label coat --out one.zip --bundle edge")
    Path("regions.csv").write_text("name,left,top,right,bottom\nA,0,0,0.5,1\nB,0.5,0,1,1\n")
    onesdaug("enroll base-photos --out regions.zip --bundle edge --regions regions.csv")
    # They hold this machine's folders.
    for path in map(Path, ("named.zip", "edge.zip", "one.zip", "regions.zip")):
        stored = Enrolment.load(path)
        folders = {name: [f"support/{name}"] for name in stored.header.folders}
        stored.with_header(folders=folders, fit=stored.header.fit).save(path)


def write_taught():
    """Notes with a history and a saved frame, and a camera's events."""
    write_video(Path("base.mp4"), [scene("coat")] * 5 + [scene("dress")] * 5)
    with (
        SharedChain(Path("edge"), DeviceOptions()) as chain,
        open_camera("base.mp4", [Path("taught.zip")], chain) as (watcher, pages),
    ):
        client = TestClient(create_teaching_app(pages, None), "http://127.0.0.1")
        list(watcher)
        shot = {"shot": client.get("/live").json()["shot"]}
        act(client, "label", targets=[shot], name="coat")
        act(client, "label", targets=[shot], name="dress")
    with (
        SharedChain(Path("edge"), DeviceOptions()) as chain,
        open_camera("base.mp4", [Path("taught.zip")], chain) as (watcher, pages),
    ):
        list(watcher)


def write_random_bundle():
    """A trained encoder beside a generator of random weights, made as small as the other."""
    with patch("onesdaug.models.diffusion.lookup.FULL_SIZE", TINY):
        onesdaug(
            "export --target cpu --random-weights --size 16 --upscaler none --bundle random --vae "
            "./models/vae --encoder ./models/models/image_encoder"
        )


def write_student():
    """A map has both kinds of network that wrap others."""
    onesdaug("distill base-photos --bundle bundle --into map --out base-map")
    shutil.copy("base-map/distilled.pt", "map.pt")


def write_classifier():
    """Pickled with a relative path to its bundle, so that it opens wherever it is unpacked."""
    with load_bundle("bundle") as bundle:
        classifier = Classifier.load("classes.zip", bundle)
        bundle._chain.folder = Path("bundle")
        Path("classifier.pickle").write_bytes(pickle.dumps(classifier))


def write_checkpoint():
    write_stripes(Path("base"), range(4), 3)
    onesdaug(
        "train base --out base-run --head feat --size 16 --way 2 --queries 1 --pretrain-epochs 1 "
        "--epochs 1 --episodes 1"
    )
    saved = torch.load("base-run/encoder.pth")
    coarse(saved["params"].values())
    torch.save(saved, "encoder.pth")


def write_all():
    write_garments(Path("support"), 1)
    Path("queries").mkdir()
    garment("coat", 3).save("queries/coat.png")
    garment("sneaker", 3, (4, 4)).save("queries/small.png")
    classes = {name: f"support/{name}" for name in ("coat", "dress", "sneaker")}
    episode = {"version": 1, "support": classes, "query": "queries"}
    Path("episode.json").write_text(json.dumps(episode))
    write_bundles()
    write_checkpoint()
    onesdaug("enroll support --out classes.zip --bundle bundle")
    Enrolment.load(Path("classes.zip")).with_header(folders={}).save(Path("classes.zip"))
    write_classifier()
    write_int8_bundle()
    write_edge_bundle()
    write_taught()
    write_student()
    write_random_bundle()
    shutil.rmtree("models")
    onesdaug("augment queries --out views --bundle bundle")
    Path("answers.json").write_text(json.dumps(answers(), indent=1))


def kept(member):
    name = Path(member.name).name
    if name.startswith(("base", "cache")) or name.endswith((".lock", ".html")):
        return None
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with TemporaryDirectory() as folder, chdir(folder):
        write_all()
        with tarfile.open(archive, "x:xz", preset=9) as file:
            file.add(".", filter=kept)
