"""Running a packed model as a program without onesdaug would."""

import json

import numpy as np
import onnxruntime as ort
from PIL import Image


def packed_answers(model, paths):
    """The class names, and each image's scores and unknown flag."""
    session = ort.InferenceSession(model)
    images = [np.asarray(Image.open(path).convert("RGB"))[None] for path in paths]
    rows = [session.run(["scores", "unknown"], {"image": image}) for image in images]
    scores, unknown = map(np.concatenate, zip(*rows, strict=True))
    return json.loads(session.get_modelmeta().custom_metadata_map["classes"]), scores, unknown
