"""Lists all that programs can rely on: python -m tests.stored.interface > release-N.txt

Run it once, on a release's own commit. It needs TensorRT-RTX, for `build`.
"""

import inspect
import json
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin

from typer.main import get_command

import onesdaug
from onesdaug.cli.main import app
from tests.support.commands import run
from tests.support.datasets import write_garments
from tests.support.servers import serving

QUICK = "--bundle bundle --steps 1"
COMMANDS = {
    "doctor": "--bundle bundle --no-trial",
    "infer": f"episode.json {QUICK}",
    "enroll": "--out classes.zip",
    "classify": f"classes.zip queries {QUICK}",
    "augment": f"queries --out more-views {QUICK}",
    "bench": f"--noise 0.25 --repeats 1 {QUICK}",
    "eval": f"photos --queries 1 --episodes 2 --split-gain {QUICK}",
    "eval --adapt": "finetune --adapt-steps 1 --adapt-batch-size 4 --bundle adapted --queries 1 "
    "--episodes 2 photos",
    "tune": f"photos --budget-ms 9999 --noise 0.25 --guidance 1 --views 1 --no-save {QUICK}",
    "train": "photos --size 16 --way 2 --queries 1 --pretrain-epochs 1 --epochs 0",
    "adapt": "episode.json --pool photos --encoder encoder.pth --out own --steps 1 --batch-size 4",
    "export": "--target cpu --generator none --encoder encoder.pth --bundle plain",
    "build": "--bundle plain",
}


def choices(option):
    kind = option.type_descriptor.annotation
    return get_args(kind) if get_origin(kind) is Literal else ()


def flags(command, name):
    yield f"command {name}"
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    yield from (f"argument {name} {place}" for place in range(len(arguments)))
    for one in command.params:
        for flag in () if one in arguments else (*one.opts, *one.secondary_opts):
            yield f"flag {name} {flag}"
            yield from (f"flag {name} {flag} {value}" for value in choices(one))
        if one.envvar:
            yield f"variable {name} {one.envvar}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{name} {word}")


def python_names():
    for name in onesdaug.__all__:
        found = getattr(onesdaug, name)
        members = {f"{name}.{n}": getattr(found, n) for n in dir(found) if not n.startswith("_")}
        if inspect.isclass(found) and issubclass(found, Exception):
            yield from (f"python {name} is {base.__name__}" for base in found.__mro__)
            continue
        for path, member in ({name: found} | members).items():
            yield f"python {path}"
            if callable(member) and path != "LoadedBundle":  # Only `load_bundle` makes one.
                for place, one in enumerate(inspect.signature(member).parameters.values()):
                    positional = one.kind == one.POSITIONAL_OR_KEYWORD
                    yield f"python {path}({one.name}){f' at {place}' * positional}"


def keys(document, path):
    yield f"json {path}"
    if isinstance(document, list):
        for item in document:
            yield from keys(item, f"{path}[]")
    elif isinstance(document, dict) and not path.endswith("libraries"):  # Those vary by machine.
        for name, value in document.items():
            yield from keys(value, f"{path}.{name}")


def routes():
    with serving("classes.zip", "--bundle", "bundle") as (_, client):
        api, metrics = client.get("/openapi.json").json(), client.get("/metrics").text
    for path, methods in api["paths"].items():
        for method, about in methods.items():
            yield f"route {method} {path}"
            yield from (f"route {method} {path} {p['name']}" for p in about.get("parameters", ()))
    for name, schema in api["components"]["schemas"].items():
        yield from (f"schema {name}.{key}" for key in schema.get("properties", ()))
    names = (line.split()[2] for line in metrics.splitlines() if line.startswith("# TYPE onesdaug"))
    yield from (f"metric {name}" for name in names if not name.endswith("_created"))


def interface(folder):
    with tarfile.open(Path(__file__).with_name("version-1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    found = {*flags(get_command(app), "onesdaug"), *python_names()}
    with chdir(folder):
        write_garments(Path("photos"), 4)
        for name, rest in COMMANDS.items():
            found.update(keys(run(*f"{name} {rest} --json".split()).json(), name))
        classify = ("classify", *COMMANDS["classify"].split(), "--format")
        line = run(*classify, "jsonl").succeeded().out.splitlines()[0]
        found.update(keys(json.loads(line), "classify jsonl"))
        found.add(f"csv {run(*classify, 'csv').succeeded().out.splitlines()[0]}")
        return found | set(routes())


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print("\n".join(sorted(interface(scratch))))
