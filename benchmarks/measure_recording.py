"""Time `teach` and `enroll` on a long 1080p recording, which is a short clip copied in a loop.

    python -m benchmarks.measure_recording BUNDLE [--hours 10] [--container mp4] [--key-seconds 2]

It needs ffmpeg, and 0.5 GB of temporary space for each hour.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from onesdaug.inputs.samples import photos
from tests.support.commands import command
from tests.support.videos import ffmpeg

CLIP_SECONDS = 19.96  # An odd length, so that the frames which are taken differ.


def write_recording(folder: Path, container: str, hours: float, key_seconds: int) -> Path:
    """Write the recording, and return its path."""
    pan = "scale=2400:1350,loop=-1:1,crop=1920:1080:n:n/2,format=yuv420p"
    how = f"-preset veryfast -b:v 1M -g {25 * key_seconds} -t {CLIP_SECONDS}"
    (folder / "photo.jpg").write_bytes(photos()[0].read_bytes())
    ffmpeg(f"-r 25 -i photo.jpg -vf {pan} {how} clip.mp4", folder)
    ffmpeg(f"-stream_loop -1 -i clip.mp4 -c copy -t {3600 * hours} long.{container}", folder)
    return folder / f"long.{container}"


def time_commands(video: Path, folder: Path, bundle: str) -> None:
    """Print how long each command takes, with an empty feature cache."""
    os.environ["XDG_CACHE_HOME"] = str(folder)
    teach = command("teach", video, "--out", folder / "taught.zip", "--bundle", bundle, "--port", 0)
    started = time.monotonic()
    with subprocess.Popen(teach, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        url = process.stdout.readline().split()[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            while not client.get("/images?view=ask").json()["images"]:
                time.sleep(0.2)
            print(f"teach showed its first frames after {time.monotonic() - started:.1f} s.")
            while not (reading := client.get("/state").json()["reading"])["finished"]:
                time.sleep(1)
            print(f"It had all {reading['total']} after {time.monotonic() - started:.0f} s.")
        process.terminate()
    started = time.monotonic()
    enroll = command("enroll", video, "--label", "a", "--out", folder / "a.zip", "--bundle", bundle)
    subprocess.run(enroll, check=True, capture_output=True)
    print(f"enroll took {time.monotonic() - started:.1f} s.")


def main() -> None:
    """Write the recording in a temporary folder, and time the commands on it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--hours", type=float, default=10)
    parser.add_argument("--container", default="mp4")
    parser.add_argument("--key-seconds", type=int, default=2)
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        video = write_recording(Path(scratch), given.container, given.hours, given.key_seconds)
        print(f"The recording has {video.stat().st_size / 1e9:.1f} GB.")
        time_commands(video, Path(scratch), given.bundle)


if __name__ == "__main__":
    main()
