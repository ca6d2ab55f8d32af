"""The command that a message gives for a missing extra."""

import json
import sys
from pathlib import Path

import pytest

from onesdaug import installation
from onesdaug.installation import install_command

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """Stands in for an installation outside the checkout, with pip's record of its source."""
    record = tmp_path / "onesdaug-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onesdaug\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installation, "_CHECKOUT", tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    return lambda **origin: (record / "direct_url.json").write_text(json.dumps(origin))


def test_a_clone_is_named_by_its_path():
    assert install_command("serve").endswith(f'pip install -e "{ROOT}[serve]"')


def test_a_wheel_is_named_while_it_exists(installed_from, tmp_path):
    wheel = tmp_path / "my wheels" / "onesdaug-0.1.0-py3-none-any.whl"
    installed_from(url=wheel.as_uri(), archive_info={})
    assert install_command("serve") == f'{sys.executable} -m pip install "onesdaug[serve]"'
    wheel.parent.mkdir()
    wheel.touch()
    assert install_command("serve").endswith(f'pip install "{wheel}[serve]"')


def test_a_git_url_keeps_its_commit(installed_from):
    installed_from(url="https://example.org/o.git", vcs_info={"vcs": "git", "commit_id": "abc123"})
    expected = 'pip install "onesdaug[pack] @ git+https://example.org/o.git@abc123"'
    assert install_command("pack").endswith(expected)


def test_a_local_git_url_gets_the_host_that_older_pips_need(installed_from, tmp_path):
    installed_from(url=tmp_path.as_uri(), vcs_info={"vcs": "git", "commit_id": "abc123"})
    assert install_command("pack").endswith(f'@ git+file://localhost{tmp_path}@abc123"')


def test_another_environments_pip_is_not_suggested(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert install_command("cpu").startswith(f"{sys.executable} -m pip install ")
