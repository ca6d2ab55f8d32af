import pytest

from onesdaug.errors import InputError
from onesdaug.inputs.datasets import load_dataset
from onesdaug.inputs.folders.listing import walk
from tests.support.pictures import garment

IMAGES = ["a b/1.PNG", "a b/été.jpeg", "猫/download", "猫/фото.jpg"]
LITTER = [
    ".DS_Store",
    "a b/.DS_Store",
    "a b/._1.PNG",
    "a b/Thumbs.db",
    "a b/desktop.ini",
    "a b/notes.txt",
    "a b/@eaDir/1.PNG",
    "__MACOSX/a b/1.PNG",
    "README.md",
]


@pytest.fixture
def folder(tmp_path):
    for name in IMAGES + LITTER:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("BMW and other notes")
    for name in [*IMAGES, "a b/1.PNG.bak"]:
        garment().save(tmp_path / name, "PNG")
    (tmp_path / "a b" / "up").symlink_to("..")
    (tmp_path / "a b" / "self").symlink_to("self")
    (tmp_path / "here").symlink_to(".")
    return tmp_path


def names(paths, folder):
    return [path.relative_to(folder).as_posix() for path in paths]


def test_only_the_images_are_found(folder):
    assert names(walk(folder), folder) == names(load_dataset(folder).paths, folder) == IMAGES
    assert list(load_dataset(folder).classes) == ["a b", "猫"]


def test_links_are_followed_and_a_loop_between_folders_ends(folder):
    (folder / "a b" / "over").symlink_to("../猫")
    (folder / "猫" / "back").symlink_to("../a b")
    assert names(walk(folder / "猫"), folder / "猫") == [
        "download",
        "фото.jpg",
        "back/1.PNG",
        "back/été.jpeg",
    ]


def test_one_name_in_two_spellings_is_not_merged_silently(tmp_path):
    for name in ("\u00e9", "e\u0301"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    with pytest.raises(InputError, match="two ways"):
        load_dataset(tmp_path)
