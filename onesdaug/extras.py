"""Trying each optional part that is installed, for `onesdaug doctor`.

A package can be present and still fail, as when a new release drops an argument that we pass. So
each trial does a small job through the code that the commands use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from onesdaug import progress
from onesdaug.bundle.pocket import unpack_pocket_bundle
from onesdaug.errors import BackendError, NumericalError, require
from onesdaug.inputs.images.decoding import load_image
from onesdaug.installation import install_command
from onesdaug.runtime.chain import Chain
from onesdaug.runtime.cluster import keep_ray_private
from onesdaug.runtime.diagnosis import Finding

_ORANGE = Image.new("RGB", (64, 64), (200, 120, 40))


def examine_extras() -> Iterator[Finding]:
    """Yield a finding for each extra that is installed, and one that lists the others."""
    absent = []
    for extra, trial in _TRIALS.items():
        try:
            require(extra, extra)
        except BackendError:
            absent.append(extra)
            continue
        progress.update(f"trying the {extra} extra")
        with TemporaryDirectory(prefix="onesdaug-", ignore_cleanup_errors=True) as folder:
            try:
                found = Finding(f"{extra} extra", "ok", trial(Path(folder)))
            except Exception as error:  # A library that does not fit can fail in any way.
                found = Finding(f"{extra} extra", "problem", _explain(extra, error))
        yield found
    if absent:
        yield Finding("other extras", "absent", ", ".join(absent))


def _explain(extra: str, error: Exception) -> str:
    if isinstance(error, BackendError):  # It has a remedy of its own.
        return str(error)
    return (
        f"It is installed and does not work: {type(error).__name__}: {error}\nInstall it in a new "
        f"environment, and report this as a bug if it still fails: {install_command(extra)}"
    )


def _run_a_graph(backend: str, folder: Path) -> str:
    bundle = unpack_pocket_bundle(folder)
    with progress.hidden(), Chain(bundle, backend) as chain:
        chain.load(bundle.settings(views=0))
    return "A built-in graph ran, and matched its probe."


def _load_torch(_: Path) -> str:
    import_module("onesdaug.engines.torch.backend")
    return "The backend loads."


def _find_builder(_: Path) -> str:
    from onesdaug.engines.build import find_builder

    builder = find_builder()
    return f"{builder.library} {builder.version} loads."


def _load_model_libraries(_: Path) -> str:
    from onesdaug.models.torch_setup import start_torch

    require("cpu", "Exporting")
    with progress.hidden():
        start_torch()
    import_module("onesdaug.export.from_torch.writers")
    return "torch and the model libraries load."


def _rewrite_a_graph(folder: Path) -> str:
    import onnx
    import onnx_ir as ir

    bundle = unpack_pocket_bundle(folder)
    model = ir.load(bundle.path(bundle.manifest.graphs["encode"].onnx))
    onnx.checker.check_model(ir.to_proto(ir.external_data.load_to_model(model)))
    return "A built-in graph was read and written."


def _read_a_video(folder: Path) -> str:
    import av

    from onesdaug.inputs.video import VideoSource

    import_module("onesdaug.watch.mqtt")
    with av.open(folder / "clip.mp4", "w") as clip:
        stream = clip.add_stream("mpeg4", 5, width=_ORANGE.width, height=_ORANGE.height)
        for _ in range(3):
            clip.mux(stream.encode(av.VideoFrame.from_image(_ORANGE)))
        clip.mux(stream.encode())
    with VideoSource(str(folder / "clip.mp4")).opened() as video:
        _expect_orange([frame.picture() for frame in video.frames()][-1])
    return f"A video was read with PyAV {av.__version__}."


def _read_heic(folder: Path) -> str:
    import_module("pillow_heif").from_pillow(_ORANGE).save(folder / "photo.heic")
    _expect_orange(load_image(folder / "photo.heic"))
    return "A HEIC photo was read."


def _expect_orange(picture: Image.Image) -> None:
    if (off := np.abs(np.asarray(picture, int) - _ORANGE).max()) > 8:
        raise NumericalError(f"a test picture's colour came back {off} levels off")


def _load_server(_: Path) -> str:
    for module in ("server.listening", "teach.routes"):
        import_module(f"onesdaug.{module}")
    return "The server's libraries load."


def _draw_a_chart(folder: Path) -> str:
    from matplotlib.figure import Figure

    from onesdaug.reports.plots import save

    figure = Figure(figsize=(1, 1))
    figure.subplots().plot([0, 1])
    save(figure, folder / "chart.png")
    return "A chart was drawn."


def _fit_a_logistic_head(_: Path) -> str:
    from onesdaug.fewshot.heads.logistic import LogisticHead

    LogisticHead().fit_merged(np.eye(2), np.arange(2))
    return "A logistic head was fitted."


def _load_ray(_: Path) -> str:
    keep_ray_private()
    import_module("ray.data")
    return "Ray Data loads."


_TRIALS: dict[str, Callable[[Path], str]] = {
    "cpu": partial(_run_a_graph, "cpu"),
    "openvino": partial(_run_a_graph, "openvino"),
    "trt": _find_builder,
    "torch": _load_torch,
    "export": _load_model_libraries,
    "pack": _rewrite_a_graph,
    "watch": _read_a_video,
    "heic": _read_heic,
    "serve": _load_server,
    "plot": _draw_a_chart,
    "logistic": _fit_a_logistic_head,
    "ray": _load_ray,
}
"""By extra: a function that works in an empty folder, and says what it did."""
