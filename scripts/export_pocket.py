"""Export the pocket model, and store its bundle in the package for `onesdaug demo`.

Run it when the pocket model or a graph changes: python scripts/export_pocket.py
"""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from onesdaug.bundle.manifest import MANIFEST
from onesdaug.bundle.pocket import ARCHIVE
from onesdaug.bundle.recipe import load_recipe
from onesdaug.export.job import export_bundle
from onesdaug.files import DATA, staged


def main() -> None:
    """Replace the shipped archive. It holds no date and no path of this machine."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bundle = export_bundle(load_recipe("pocket"), "cpu", folder)
        manifest = bundle.manifest.model_dump(mode="json")
        for section in manifest["recipe"].values():
            if isinstance(section, dict) and Path(section.get("model", "")).is_absolute():
                section["model"] = Path(section["model"]).relative_to(DATA).as_posix()
        members = {MANIFEST: json.dumps(manifest).encode()}
        for path in sorted(folder.glob("graphs/*/*")):
            members[path.relative_to(folder).as_posix()] = path.read_bytes()
    with staged(ARCHIVE) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    main()
