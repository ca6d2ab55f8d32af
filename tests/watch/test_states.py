"""From answers to states."""

import pytest

from onesdaug.watch.states import Answer, StateTracker


def states(letters, hold=1.0, step=0.2):
    """A capital is a clear answer, and a small letter a doubtful one."""
    tracker = StateTracker(hold)
    found = [
        tracker.observe(n * step, Answer(letter.upper(), 0.9, 1 if letter.isupper() else 0.05))
        for n, letter in enumerate(letters)
    ]
    return [(one.label, round(one.since, 1)) for one in (*found, tracker.finish()) if one]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("AAAAAAAAAABBBBBBB", [("A", 0), ("B", 2.0)]),
        ("AAAAAAAAAABBBBAAAAAAAA", [("A", 0)]),
        ("AAAAAAAAAABBBABBB", [("A", 0), ("B", 2.0)]),
        ("AAAAAAAAAABaBBBBB", [("A", 0), ("B", 2.0)]),
        ("AAAAAAAAAABAAAAAAAAABBBBBB", [("A", 0), ("B", 4.0)]),
        ("AAAAAAAAAABBCCCCCCC", [("A", 0), ("C", 2.4)]),
        ("AAAAAAAAAA" + "bbbbbbaaaaaa" * 5, [("A", 0)]),
        ("AAAAAAAAAA" + "b" * 20, [("A", 0), ("B", 2.0)]),
        ("AAAAAAAAAA" + "BA" * 20, [("A", 0)]),
        ("BAAAAAAAA", [("A", 0)]),
        ("AA", [("A", 0)]),
    ],
)
def test_a_state_must_last_and_is_dated_from_its_start(letters, expected):
    assert states(letters) == expected


def test_with_no_hold_every_change_is_an_event():
    assert states("ABbA", hold=0) == [("A", 0), ("B", 0.2), ("A", 0.6)]


def test_one_frame_of_a_slow_camera_is_no_state():
    assert states("AAABAAABB", step=2) == [("A", 0), ("B", 14)]
