"""What is asked of a stored archive, in the folder where it was unpacked."""

import os
from pathlib import Path

import torch
from PIL import Image

from onesdaug.bundle import Bundle
from onesdaug.bundle.recipe import EncoderRecipe
from onesdaug.classifier.enrolment import Enrolment
from onesdaug.inputs.images.decoding import load_image
from onesdaug.models.encoders.lookup import find_encoder
from onesdaug.teach.camera.event_log import EventLog
from onesdaug.teach.notes import Notes
from tests.support.commands import run
from tests.support.pictures import features as encode
from tests.support.pictures import garment

COMMANDS = (
    "infer episode.json --bundle bundle",
    "classify classes.zip queries --bundle bundle",
    "classify adapted queries",
    "classify adapted queries --head pool",
)


def write_scenes(folder):
    """Large photos with a garment in a small region. The files `region-N.zip` were made from them:

    onesdaug enroll scenes --out region-N.zip --bundle edge --region 0.5 0.5 0.505 0.505
    """
    for name in ("coat", "sneaker"):
        scene = Image.new("L", (2048, 2048))
        scene.paste(garment(name).resize((10, 10), Image.Resampling.NEAREST), (1024, 1024))
        (folder / name).mkdir(parents=True)
        scene.save(folder / name / "0.bmp")


def answers():
    found = {}
    for line in COMMANDS:
        found[line] = [
            number
            for one in run(*line.split(), "--no-calibrate", "--json").json()["predictions"]
            for number in (*one["scores"].values(), one["distance"], one["views"])
        ]
    for file in ("encoder.pth", "adapted/adapted.pt", *map(str, Path().glob("map.pt"))):
        encoder = find_encoder(EncoderRecipe(model=file)).load()
        side = encoder.pixels.preprocessing.crop
        with torch.no_grad():
            features = encoder.network(torch.arange(3.0 * side**2).sin().view(1, 3, side, side))
        heads = [float(abs(weights).mean()) for _, weights in sorted((encoder.head or {}).items())]
        found[file] = [*features[0].tolist(), *heads, *encoder.pixels.mean, encoder.temperature]
    if Path("int8").exists():  # Since version 2.
        computed = encode(Bundle.open(Path("int8")), [load_image(Path("queries/coat.png"))], "cpu")
        stored = Enrolment.load(Path("int8.zip"))
        for name, vector in (("int8", computed[0, 0]), ("int8.zip", stored.features[-1, 0])):
            found[name] = (vector / abs(vector).max()).tolist()
        found["int8.zip"].append(float(stored.header.precision.startswith("int8")))
    if Path("edge").exists():  # Since version 3.
        for line in (
            "classify edge.zip queries",
            "classify named.zip queries",
            "infer episode.json",
        ):
            found[f"{line} --bundle edge"] = [
                float(number)
                for one in run(*line.split(), "--bundle", "edge", "--json").json()["predictions"]
                for number in (*one["scores"].values(), one["novelty"], one["unknown"])
            ]
    if Path("random").exists():  # Since version 4.
        line = "infer episode.json --bundle random --noise 0"
        answered = run(*line.split(), "--json").json()
        found[line] = [one["distance"] for one in answered["predictions"]]
        found[line].append(len(answered["random_graphs"]))
    if Path("one.zip").exists():  # Since version 5.
        answered = run("classify", "one.zip", "queries", "--bundle", "edge", "--json").json()
        found["one class"] = [one["novelty"] for one in answered["predictions"]]
        found["one class"].append(answered["fit"]["novelty_limit"])
    if Path("regions.zip").exists():  # Since version 6.
        answered = run("classify", "regions.zip", "queries", "--bundle", "edge", "--json").json()
        found["regions"] = [one["distance"] for one in answered["predictions"]]
        notes = Notes.of(Enrolment.load(taught := Path("taught.zip")), taught)
        saved = sum(map(os.path.isfile, notes.pictures.values()))
        found["taught"] = [
            len(notes.done),
            saved,
            len(EventLog(Path("taught-camera/events")).events),
        ]
    return found
