import pytest

from onesdaug.errors import InputError
from onesdaug.inputs import decoding, read_ahead
from onesdaug.inputs.reader import Reader
from tests.support.commands import run


@pytest.fixture
def decoded(monkeypatch):
    names, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda f, *a: names.append(a[0]) or decode(f, *a))
    return names


def test_each_command_decodes_an_image_once(
    cpu_bundle, support, queries, episode, tmp_path, decoded, copy_of
):
    file, options = tmp_path / "classes.zip", ("--bundle", copy_of(cpu_bundle).folder, "--views", 0)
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
    monkeypatch.setattr(read_ahead, "KEPT_BYTES", room)
    calls = []

    def read(number):
        calls.append(number)
        return bytes([number]) * 1000

    count, results = read_ahead.read_ahead(range(20), read)
    assert count == len(calls) == 20
    assert [result[0] for result in results] == list(range(20))
    assert len(calls) == 20 + read_twice


def test_the_first_bad_file_is_named_with_the_remedy(queries, tmp_path):
    paths = [*sorted(queries.iterdir()), *(tmp_path / f"{n}.png" for n in range(20))]
    with pytest.raises(InputError, match=r"\b0\.png: No such file.* Skip it\.$"):
        Reader(checks_first=True, remedy="Skip it.").stream(
            paths, lambda one: Reader().load(one.image)
        )
