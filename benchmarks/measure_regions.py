"""Follow the spaces of `parking` as one video of its second day, with one enrolment.

    python -m benchmarks.measure_regions PARKING --bundle DIR [--seeds 2]

Each space is a tile of a 1080p picture, and each quarter of an hour lasts three seconds. The
examples are ten random crops of each class from the first day. Each moment is judged at its end.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from PIL import Image

from benchmarks.measure_watching import watch, without_small_network
from onesdaug.runtime.shared import DeviceOptions, SharedChain
from tests.support.commands import run

COLUMNS, ROWS, TILE = 6, 4, (320, 270)
RATE, MOMENT_SECONDS, EXAMPLES = 5, 3, 10


def space_of(crop: Path) -> str:
    """Return the name of a crop's space, such as `space-01`."""
    return crop.stem.partition("_")[0]


def tile_of(crop: Path) -> np.ndarray:
    """Return a crop at the size of a tile."""
    return np.asarray(Image.open(crop).convert("RGB").resize(TILE, Image.Resampling.BICUBIC))


def tiled(tiles: Sequence[np.ndarray]) -> np.ndarray:
    """Lay tiles out row by row, and leave any other places black."""
    grid = np.array([*tiles, *[0 * tiles[0]] * (COLUMNS * ROWS - len(tiles))])
    return np.vstack([np.hstack(list(row)) for row in np.split(grid, ROWS)])


def write_video(path: Path, frames: Iterable[np.ndarray], rate: int) -> None:
    """Write 1080p H.264 as a camera would, at 4 Mbit/s with a key frame every two seconds."""
    with av.open(str(path), "w") as container:
        options = {"preset": "superfast", "bf": "0", "g": str(2 * rate)}
        stream = container.add_stream("libx264", rate, options)
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = COLUMNS * TILE[0], ROWS * TILE[1], 4_000_000
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def enrol(parking: Path, names: Sequence[str], bundle: Path, seed: int, file: Path) -> None:
    """Write an enrolment of the first day, with a named region for each tile."""
    random, examples = np.random.default_rng(seed), file.with_name("examples.csv")
    rows = [
        f"{crop.absolute()},{state}"
        for state in ("car", "empty")
        for crop in random.permutation(np.array(sorted((parking / "day-1" / state).iterdir())))[
            :EXAMPLES
        ]
    ]
    examples.write_text("\n".join(["filename,label", *rows]), "utf-8")
    regions, rows = file.with_name("regions.csv"), []
    for number, name in enumerate(names):
        top, left = divmod(number, COLUMNS)
        edges = left / COLUMNS, top / ROWS, (left + 1) / COLUMNS, (top + 1) / ROWS
        rows.append(",".join(map(str, [name, *edges])))
    regions.write_text("\n".join(["name,left,top,right,bottom", *rows]), "utf-8")
    given = "--replace", "--regions", regions, "--bundle", bundle
    run("enroll", examples, "--out", file, *given).succeeded()


def main() -> None:
    """Print the share of states that are right, with the small network and without."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parking", type=Path)
    parser.add_argument("--bundle", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    crops = {tuple(one.stem.split("_")): one for one in given.parking.glob("day-2/*/*.jpg")}
    spaces, moments = (sorted({key[n] for key in crops}) for n in (0, 1))

    def frames() -> Iterable[np.ndarray]:
        shown = dict[str, np.ndarray]()  # A space with no crop at some moment stays as it was.
        for moment in moments:
            shown |= {s: tile_of(crops[s, moment]) for s in spaces if (s, moment) in crops}
            yield from [tiled([shown[space] for space in spaces])] * (RATE * MOMENT_SECONDS)

    with (
        TemporaryDirectory() as folder,
        SharedChain(given.bundle, DeviceOptions()) as chain,
        without_small_network(given.bundle) as alone,
    ):
        write_video(clip := Path(folder, "day.mp4"), frames(), RATE)
        for seed in range(given.seeds):
            enrol(given.parking, spaces, given.bundle, seed, file := Path(folder, "lot.zip"))
            for name, one in (("With the small network", chain), ("The encoder alone", alone)):
                started, right = time.perf_counter(), []
                events, runs = watch(clip, file, one)
                for (space, moment), crop in crops.items():
                    end = (moments.index(moment) + 1) * MOMENT_SECONDS
                    states = [e.label for e in events if e.region == space and e.seconds < end]
                    right.append(states[-1] == crop.parent.name)
                print(
                    f"{name}: {100 * np.mean(right):.1f}% of {len(right)} states, {runs} runs, "
                    f"{time.perf_counter() - started:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
