import pytest

from onesdaug.errors import InputError
from onesdaug.inputs import decoding, reading
from onesdaug.progress import SILENT
from tests.support.commands import run


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda f, *a: names.append(a[0]) or decode(f, *a))
    return names


def test_each_command_decodes_an_image_once(
    cpu_bundle, support, queries, episode, tmp_path, decoded
):
    file, options = tmp_path / "classes.zip", ("--bundle", cpu_bundle.folder, "--views", 0)
    commands = {
        10: ("enroll", support, "--out", file),
        7: ("classify", file, queries),
        35: ("infer", episode),
    }
    for count, command in commands.items():
        decoded.clear()
        run(*command, *options).succeeded()
        assert len(decoded) == len(set(decoded)) == count


@pytest.mark.parametrize(("room", "read_twice"), [(10**6, 0), (2500, 17), (0, 20)])
def test_what_does_not_fit_is_read_again_in_order(monkeypatch, room, read_twice):
    monkeypatch.setattr(reading, "KEPT_BYTES", room)
    calls = []

    def read(number):
        calls.append(number)
        return bytes([number]) * 1000

    with reading.read_beforehand(range(20), read, SILENT) as (count, results):
        assert count == len(calls) == 20
        assert [result[0] for result in results] == list(range(20))
    assert len(calls) == 20 + read_twice


def test_the_first_bad_item_is_named_with_the_remedy():
    def read(number):
        if number > 4:
            raise InputError(f"{number} is bad.")

    with (
        pytest.raises(InputError, match=r"^5 is bad\. Skip it\.$"),
        reading.read_beforehand(range(20), read, SILENT, "Skip it."),
    ):
        pass
