"""Time each graph of an `openvino` bundle, and compare its rate with this processor's peak.

    python benchmarks/measure_graphs.py BUNDLE [GRAPH ...]

A graph runs on one image of its probe. The peak is the rate of one large layer in OpenVINO.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from onesdaug.bench.timing import Repeats, repeat
from onesdaug.bundle import Bundle
from onesdaug.bundle.manifest import graph_names
from onesdaug.engines.compare import split_probe
from onesdaug.engines.loading import load_engine, open_device
from onesdaug.engines.openvino import linear_layers, ov

SIDE = 1536
REPEATS = Repeats(least=3, most=30, seconds=3)


def peak(*, int8: bool) -> float:
    """Return the most operations a second that a square layer reaches, in billions."""
    ops, core, random = ov.opset13, ov.Core(), np.random.default_rng(0)
    x = given = ops.parameter([SIDE, SIDE], np.float32)
    weight = ops.constant(random.random((SIDE, SIDE), np.float32))
    if int8:
        x = ops.fake_quantize(x, *[ops.constant(np.float32(end)) for end in (0, 1) * 2], 256)
        integers = ops.convert(random.integers(-60, 60, (SIDE, SIDE), np.int8), np.float32)
        weight = ops.multiply(integers, np.full((SIDE, 1), 0.5, np.float32))
    model = ov.Model([ops.matmul(x, weight, False, True)], [given])
    if linear_layers.has_slow_int8_products(core):
        linear_layers.use_convolutions(model)
    request = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    ).create_infer_request()
    request.get_input_tensor().data[:] = random.random((SIDE, SIDE))
    return 2e-9 * SIDE**3 / min(repeat(partial(request.infer, share_outputs=True), REPEATS))


def seconds_for(bundle: Bundle, name: str) -> float:
    """Return a graph's median time for one image."""
    device, graph = open_device(bundle), bundle.manifest.graphs[name]
    try:
        inputs, _ = split_probe(graph, bundle.arrays(graph.probe), 1)
        run = partial(load_engine(device, bundle, name, 1).run_once, inputs)
        run()
        return float(np.median(repeat(run, REPEATS)))
    finally:
        device.backend.close()


def main() -> None:
    """Print the peaks, and a line for each graph."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("graphs", nargs="*", help="default: all that images go through")
    given = parser.parse_args()
    bundle, best = Bundle.open(given.bundle), peak(int8=True)
    print(f"Billions of operations a second: {best:.0f} in INT8, {peak(int8=False):.0f} in FP32.")
    for name in given.graphs or graph_names(bundle.manifest.recipe):
        seconds, tflop = seconds_for(bundle, name), bundle.manifest.graphs[name].tflop
        share = 1e3 * tflop / seconds / best
        print(f"{name}: {tflop:.3g} TFLOP in {seconds:.3g} s, {share:.0%} of the INT8 peak")


if __name__ == "__main__":
    main()
