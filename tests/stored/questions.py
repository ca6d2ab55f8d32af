"""What is asked of a stored archive, in the folder where it was unpacked."""

from pathlib import Path

import torch

from onesdaug.models.encoders import find_encoder
from onesdaug.recipe import EncoderRecipe
from tests.support.commands import run

COMMANDS = (
    "infer episode.json --bundle bundle",
    "classify classes.zip queries --bundle bundle",
    "classify adapted queries",
    "classify adapted queries --head pool",
)


SINCE_VERSION_2 = ("classify int8.zip queries --bundle int8 --backend cpu --metric cosine",)


def answers():
    found = {}
    for line in COMMANDS + SINCE_VERSION_2 * Path("int8").exists():
        found[line] = [
            number
            for one in run(*line.split(), "--json").json()["predictions"]
            for number in (*one["scores"].values(), one["distance"], one["views"])
        ]
    for file in ("encoder.pth", "adapted/adapted.pt"):
        encoder = find_encoder(EncoderRecipe(model=file)).load()
        side = encoder.pixels.preprocessing.crop
        with torch.no_grad():
            features = encoder.network(torch.arange(3.0 * side**2).sin().view(1, 3, side, side))
        heads = [float(abs(weights).mean()) for _, weights in sorted(encoder.head.items())]
        found[file] = [*features[0].tolist(), *heads, *encoder.pixels.mean, encoder.temperature]
    return found
