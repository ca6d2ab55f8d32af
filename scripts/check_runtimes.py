#!/usr/bin/env python
"""Run packed files in other runtimes, and compare their scores with those of our ONNX Runtime.

    python scripts/check_runtimes.py PHOTO model.onnx fixed-size.onnx

Each runtime is installed alone in a new folder, with uv or npm. The last is the WebAssembly build
that browsers use, which Node.js runs here.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from onesdaug.engines.ort import ort

_PYTHON = """
import sys, numpy, {module}
path, image = sys.argv[1], numpy.load("image.npy")
{lines}
print(scores[0].tolist())
"""
_ONNX_RUNTIME = _PYTHON.format(
    module="onnxruntime",
    lines='(scores,) = onnxruntime.InferenceSession(path).run(["scores"], {"image": image})',
)
_OPENVINO = _PYTHON.format(
    module="openvino", lines='scores = openvino.compile_model(path, "CPU")(image)["scores"]'
)
_OPENCV = _PYTHON.format(
    module="cv2",
    lines='net = cv2.dnn.readNet(path); net.setInput(image); scores = net.forward("scores")',
)
_BROWSER = """
const ort = require("onnxruntime-web"), fs = require("fs");
const image = new ort.Tensor("uint8", fs.readFileSync("image.bin"), JSON.parse(process.argv[2]));
ort.InferenceSession.create(fs.readFileSync(process.argv[1]))
  .then((session) => session.run({ image }))
  .then(({ scores }) => console.log(JSON.stringify([...scores.data])));
"""
RUNTIMES = {
    "onnxruntime==1.17.* numpy<2": _ONNX_RUNTIME,
    "openvino": _OPENVINO,
    "opencv-python-headless==4.14.*": _OPENCV,
    "opencv-python-headless==5.1.*": _OPENCV,
    "onnxruntime-web": _BROWSER,
}


def install(packages: str, folder: str) -> list[str]:
    """Install a runtime in `folder`, and return the command that runs a model there."""
    program = RUNTIMES[packages]
    if program == _BROWSER:
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, packages], check=True)
        return ["node", "--eval", program]
    pip = ["-m", "uv", "pip", "install", "--quiet", "--python", sys.executable, "--target", folder]
    subprocess.run([sys.executable, *pip, *packages.split()], check=True)
    return [sys.executable, "-S", "-c", program]


def main() -> None:
    """Print, for each runtime and file, the largest difference in a score or how it failed."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("photo", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    given, cases = parser.parse_args(), {}
    for model in given.models:
        session, photo = ort.InferenceSession(model), Image.open(given.photo).convert("RGB")
        side = session.get_inputs()[0].shape[1]
        image = np.asarray(photo.resize((side, side)) if isinstance(side, int) else photo)[None]
        cases[model] = image, session.run(["scores"], {"image": image})[0][0]
    for packages in RUNTIMES:
        with TemporaryDirectory() as folder:
            command = install(packages, folder)
            for model, (image, expected) in cases.items():
                np.save(Path(folder, "image.npy"), image)
                image.tofile(Path(folder, "image.bin"))
                arguments = [*command, str(model.resolve()), json.dumps(image.shape)]
                ran = subprocess.run(arguments, cwd=folder, capture_output=True, check=False)
                if ran.returncode:
                    said = " ".join(ran.stderr.decode(errors="replace").split())[-200:]
                    outcome = f"failed with status {ran.returncode}: {said}"
                else:
                    scores = json.loads(ran.stdout.splitlines()[-1])
                    outcome = f"off by at most {np.abs(scores - expected).max():.4f}"
                print(f"{packages}, {model}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
