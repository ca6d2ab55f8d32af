"""Replacing a file keeps what an ordinary write would: its links and its permissions."""

import os
import shutil
import stat

import pytest

from onesdaug.classifier.enrolment import Enrolment
from onesdaug.classifier.enrolment_lock import lock_enrolment
from onesdaug.errors import InputError
from onesdaug.files import staged, write_atomically
from tests.support.commands import run


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_enroll_through_a_symbolic_link_changes_the_target_under_its_lock_and_keeps_its_mode(
    enrolled, tmp_path
):
    (tmp_path / "store").mkdir()
    target, link = tmp_path / "store" / "real.zip", tmp_path / "link.zip"
    shutil.copy(enrolled, target)
    target.chmod(0o600)
    link.symlink_to("store/real.zip")
    with lock_enrolment(target):
        run("enroll", "--out", link, "--remove", "coat").failed(2, "serving")
    run("enroll", "--out", link, "--remove", "coat").succeeded()
    assert (link.is_symlink(), mode(target)) == (True, 0o600)
    assert "coat" not in Enrolment.load(target).counts


@pytest.mark.parametrize("before", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_is_private_until_it_is_whole(tmp_path, before):
    path = tmp_path / "report.html"
    path.touch()
    path.chmod(before)
    with staged(path) as scratch:
        scratch.write_text("new")
        assert mode(scratch) == 0o600
    assert (path.read_text(), mode(path)) == ("new", before)


def test_a_new_file_has_the_usual_mode_even_at_the_end_of_a_chain_of_links(tmp_path):
    (tmp_path / "usual").touch()
    (tmp_path / "first").symlink_to("second")
    (tmp_path / "second").symlink_to("new")
    write_atomically(tmp_path / "first", "text")
    assert (tmp_path / "new").read_text() == "text"
    assert mode(tmp_path / "new") == mode(tmp_path / "usual")


def test_a_pipe_and_a_loop_of_links_are_refused_and_left_as_they_are(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="a device or a pipe"):
        write_atomically(tmp_path / "link", "text")
    with pytest.raises(OSError, match="symbolic links"):
        write_atomically(tmp_path / "loop", "text")
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "loop").is_symlink()
