"""A loaded bundle in a forked child, which has none of its parent's threads."""

import os
import subprocess
import sys

import pytest

FORKING = """
import os, signal, sys
import onesdaug

bundle = onesdaug.load_bundle(sys.argv[1])
classifier = onesdaug.Classifier.load(sys.argv[2], bundle, views=0)
before = classifier.distance(sys.argv[3:])

def in_child(work):
    if not os.fork():
        signal.alarm(60)  # A child that hangs must not outlive the test.
        try:
            print(work())
        except onesdaug.OnesdaugError as error:
            print("spawn" in str(error) and "refused")
        sys.exit()
    print(os.wait()[1], flush=True)

def same():
    return (classifier.distance(sys.argv[3:]) == before).all()

in_child(lambda: "idle")
in_child(same)
with bundle._chain.locked():
    in_child(same)
print(same())
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_of_a_process_that_has_predicted_works_or_raises_and_then_exits(
    cpu_bundle, enrolled, queries
):
    printed = subprocess.check_output(
        [sys.executable, "-c", FORKING, cpu_bundle.folder, enrolled, queries / "0.png"],
        env=os.environ | {"OMP_NUM_THREADS": "2"},  # With one thread there is none to wait for.
        text=True,
    )
    assert printed.split() == ["idle", "0", "True", "0", "refused", "0", "True"]
