"""The README and the manual, typed as a reader would."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from string import Template

import httpx
import pytest
from typer.main import get_command

from onesdaug.bundle.recipe import load_recipe
from onesdaug.cli.main import app
from onesdaug.cli.panels import EVERYDAY
from tests.support.commands import command, run
from tests.support.datasets import write_garments, write_stripes
from tests.support.pictures import garment
from tests.support.servers import serving, until
from tests.support.teaching import act
from tests.support.videos import scene, write_video

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TOO_BIG = re.compile(
    r"--target trt|^build|--ray|--random-weights|--against|facebook/|miniimagenet|fashion"
    r"|grocery/\S+csv|DATASET|--bundle (strong|conditioner|paper)|\.pth|--recipe (pocket|edge)"
    r"|--descri|rtsp://|udp://|mqtt://"
)
"""These need a GPU, a download, a camera or a large dataset, or are run by the fixtures."""
TESTED_APART = {"tutorial.md"}
PRODUCTS = {
    "Fruit/Kiwi": "sneaker",
    "Fruit/Lemon": "coat",
    "Fruit/Banana": "shirt",
    "Vegetables/Leek": "dress",
}
SHORTER = {
    "infer": "--steps 1",
    "enroll": "--steps 1",
    "augment": "--steps 1",
    "bench": "--repeats 1 --steps 1",
    "eval": "--episodes 2 --queries 1 --steps 1",
    "tune": "--noise 0.25 --steps 1 --guidance 1 --views 1 --no-save",
    "distill": "--steps 1 --epochs 1 --per-class 2",
    "adapt": "--steps 2 --batch-size 8",
    "train": "--size 16 --way 2 --queries 1 --pretrain-epochs 1 --distill-epochs 1",
    "--pool": "--adapt-steps 1 --adapt-batch-size 4",
}


def blocks(page, *languages):
    pattern = rf"(?ms)^```({'|'.join(languages)})\n(.*?)^```"
    return re.findall(pattern, PAGES[page].read_text())


def commands(block, variables):
    lines = block.replace("\\\n", "").splitlines()
    for line in lines:
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if "=" in words[0]:
            variables.update([words[0].split("=", 1)])
        else:
            yield words


def check_options(words):
    chosen, context = get_command(app), None
    while hasattr(chosen, "commands"):
        context = chosen.make_context("onesdaug", words[:1], context)
        chosen, words = chosen.commands[words[0]], words[1:]
    chosen.make_context("onesdaug", list(words), context)


@pytest.fixture
def readers_folder(cpu_bundle, enrolled, tmp_path, monkeypatch):
    """What the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cpu_bundle.folder, "onesdaug-bundle")
    for folder, name in enumerate(["examples/coat", "examples/dress", "more-examples/shirt"]):
        Path(name).mkdir(parents=True)
        for number in (1, 2):
            garment(Path(name).name, folder + number).save(f"{name}/{number}.png")
    Path("new").mkdir()
    garment("coat", 7).save("new/1.png")
    garment("dress", 7).save("new/2.png")
    write_garments(Path("photos"), 6)
    write_stripes(Path("pool"), range(4), 3)
    Path("validation-photos").symlink_to("photos")
    Path("base-classes").symlink_to("pool")
    Path("episode.json").write_text(blocks("inputs.md", "json")[0][1])
    write_video("camera.mp4", [scene("coat")] * 3)
    return tmp_path


def teach(*words):
    """Label what the page asks for: by the start of its name, or else in turn."""
    with subprocess.Popen(
        command(*words, "--port", 0), stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                until(lambda: client.get("/state").json()["reading"]["finished"])
                for n, image in enumerate(client.get("/images?view=ask").json()["images"]):
                    name, parted, _ = image["name"].partition("_")
                    act(
                        client, "label", targets=[image["id"]], name=name if parted else "ab"[n % 2]
                    )
        finally:
            process.terminate()
    assert process.returncode == 0


def run_page(page):
    """Run a page's commands and Python blocks, and return the names that they defined."""
    names = {}
    with ExitStack() as stack:
        for language, block in blocks(page, "sh", "python"):
            if language == "python":
                exec(block, names)
                continue
            for program, *words in commands(block, names):
                if program in ("mkdir", "cp"):
                    subprocess.run(["bash", "-c", " ".join([program, *words])], check=True)
                elif program == "curl" and "127.0.0.1" in words[-1]:
                    words = [word.replace("http://127.0.0.1:8000", names["url"]) for word in words]
                    subprocess.run(["curl", "--fail", "--noproxy", "*", *words], check=True)
                elif program.startswith("scripts/"):
                    assert (ROOT / program).is_file()
                elif program != "onesdaug":
                    continue
                elif TOO_BIG.search(" ".join(words)):
                    check_options(words)
                elif words[0] == "teach":
                    teach(*words)
                elif words[0] == "serve":
                    _, client = stack.enter_context(serving(*words[1:]))
                    names["url"] = str(client.base_url)
                else:
                    keys = [words[0], *["--pool"] * (words[0] == "eval" and "--pool" in words)]
                    keys = [] if "--classes" in words else keys
                    run(*words, *" ".join(SHORTER.get(k, "") for k in keys).split()).succeeded()
    return names


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh", "python") and page not in TESTED_APART]
)
def test_a_pages_examples_run_in_order(page, readers_folder, enrolled):
    if page == "serving.md":
        shutil.copy(enrolled, "classes.zip")
    if "examples/episode.json" in PAGES[page].read_text():
        shutil.rmtree("examples")
        shutil.copytree(ROOT / "examples", "examples")
    run_page(page)


def test_the_tutorial_ends_with_a_packed_model_that_knows_a_kiwi(
    cpu_bundle, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cpu_bundle.folder, "onesdaug-bundle")
    for product, stand_in in PRODUCTS.items():
        for split in ("train", "test"):
            folder = Path("grocery", split, product)
            folder.mkdir(parents=True)
            for number in range(1, 6):
                garment(stand_in, number).save(folder / f"{folder.name}_{number:03}.jpg")
    run_page("tutorial.md")
    assert capsys.readouterr().out.splitlines()[-1] == "Kiwi"
    assert Path("mistakes.html").is_file()
    assert len(list(Path("sorted").glob("*/*.jpg"))) == 20


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = blocks("watching.md", "ini")[0][1]
    check_options(re.search(r"(?m)^ExecStart=\S+ (.*)", unit)[1].split())
    file = tmp_path / "onesdaug.service"
    file.write_text(unit.replace("/opt/onesdaug/.venv", sys.prefix))
    verified = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    # A misspelt key is only a warning, which names the file.
    assert (verified.returncode, file.name in verified.stderr) == (0, False), verified.stderr


def test_the_recipe_example_loads(tmp_path):
    (tmp_path / "own.toml").write_text(blocks("export.md", "toml")[0][1])
    assert load_recipe(str(tmp_path / "own.toml")).generator.size == 384


def test_every_link_leads_to_a_file_and_a_heading():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text()):
            file = path.parent / target if target else path
            assert file.exists(), (path.name, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, (path.name, target, anchor)


@pytest.mark.parametrize("name", EVERYDAY)
def test_help_starts_with_a_few_options_and_ends_with_an_example_that_parses(name, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    shown = run(*name.split(), "--help").succeeded().out
    first = re.search(r"(?s)─ Options ─.*?╰", shown)[0]
    assert set(re.findall(r"(?m)^│[ *]+(--[\w-]+)", first)) == {
        *EVERYDAY[name][0].split(),
        "--help",
    }
    assert "<bool>" not in shown
    check_options(shown.split("Example: onesdaug ")[1].split())
