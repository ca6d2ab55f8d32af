import json

import pytest

from onesdaug.bundle import Bundle
from onesdaug.errors import InputError
from onesdaug.files import staged


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.update(format_version=99), "format version 99.*Upgrade"),
        (lambda m: m["graphs"].pop("denoise"), "lacks denoise"),
        (lambda m: m["tables"].update(path="../tables.npz"), "outside the bundle"),
        (lambda m: m["tables"].update(path="/tables.npz"), "outside the bundle"),
        (lambda m: m.pop("recipe"), "damaged.*recipe"),
        (lambda m: m["graphs"]["encode"]["preprocessing"].update(resize=40), "has been altered"),
    ],
)
def test_an_unusable_manifest_is_explained(cpu_bundle, tmp_path, damage, message):
    manifest = json.loads((cpu_bundle.folder / "manifest.json").read_text())
    assert manifest["format_version"] == 6
    damage(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        Bundle.open(tmp_path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half(path):
        with staged(path) as scratch:
            scratch.write_text("half")
            raise OSError("the disk is full")

    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"):
        write_half(tmp_path / "file")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
