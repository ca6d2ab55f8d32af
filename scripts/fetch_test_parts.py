"""Get the real parts that some tests need. Without them, those tests are skipped.

    .venv/bin/python scripts/fetch_test_parts.py

It installs mosquitto, Chromium, Firefox and ffmpeg with apt. With micromamba, it installs into this
environment the RTSP server MediaMTX, Firefox's driver, and Biome and TypeScript, which check the
page's JavaScript. It also downloads the `edge` recipe's models, which are 825 MB. On another
system, put those programs on the PATH yourself.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from onesdaug.bundle.recipe import load_recipe
from onesdaug.models.lookup import find_models

PARTS = f"{sys.prefix}/parts"


def is_missing(program: str) -> bool:
    """Return whether the tests would not find a program."""
    places = os.pathsep.join([os.environ["PATH"], f"{PARTS}/bin", "/usr/sbin"])
    return not shutil.which(program, path=places)


def run(*command: str) -> None:
    """Run a command, and show only its errors."""
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def install_with_apt() -> None:
    """Install the programs that Debian has."""
    if missing := list(
        filter(is_missing, ["mosquitto", "chromium", "firefox-esr", "ffmpeg", "openssl"])
    ):
        apt = [*["sudo"] * bool(os.geteuid()), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--no-install-recommends", *missing)


def install_with_micromamba() -> None:
    """Install the programs that conda-forge has."""
    packages = {name: name for name in ("mediamtx", "geckodriver")}
    packages |= {"biome": "biome=2.4", "tsc": "typescript=5"}
    if missing := list(filter(is_missing, packages)):
        if is_missing("micromamba"):
            sys.exit(f"Install micromamba, or put these on the PATH: {', '.join(missing)}.")
        verb = "install" if os.path.isdir(PARTS) else "create"
        run("micromamba", verb, "--yes", "--prefix", PARTS, "-c", "conda-forge", *packages.values())


def main() -> None:
    """Get all three at once."""
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(install_with_apt), pool.submit(install_with_micromamba)]
        find_models(load_recipe("edge"))
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main()
