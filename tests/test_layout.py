"""The rules of the package's layout that neither ruff nor import-linter checks."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onesdaug

MODULES = sorted(Path(onesdaug.__file__).parent.rglob("*.py"))


def test_no_folder_has_more_than_twenty_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 20


def test_no_two_public_classes_share_a_name():
    names = Counter(
        node.name
        for path in MODULES
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_help_imports_no_slow_library():
    script = "import sys, onesdaug.cli.main; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "typer" in imported
    assert {"numpy", "pydantic", "PIL", "jinja2", "torch"} & set(imported) == set()
