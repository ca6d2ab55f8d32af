import json

import pytest

from onesdaug.runtime.views import ViewGenerator
from tests.support.commands import run


def test_only_doubtful_queries_get_views_whatever_the_others_are(cpu_bundle, episode, monkeypatch):
    def infer(path, *options):
        given = ("--bundle", cpu_bundle.folder, "--noise", 0.25, "--json", *options)
        return run("infer", path, *given).json()["predictions"]

    everyone, nobody, prepared = infer(episode), infer(episode, "--gate", 0), []
    prepare = ViewGenerator.prepare
    monkeypatch.setattr(ViewGenerator, "prepare", lambda a, s: prepared.extend(s) or prepare(a, s))
    gated = infer(episode, "--gate", 0.1, "--report", episode.with_name("gated.html"))
    assert [p["views"] for p in gated] == [2 * (p["margin"] < 0.1) for p in everyone]
    assert 5 < len(prepared) == 5 + sum(p["views"] > 0 for p in gated) < 5 + len(gated)
    for found, full, plain in zip(gated, everyone, nobody, strict=True):
        assert found["scores"] == pytest.approx(
            (full if found["views"] else plain)["scores"], abs=1e-3
        )

    alone = json.loads(episode.read_bytes())
    index = next(i for i, p in enumerate(gated) if p["views"])
    episode.with_name("alone.json").write_text(
        json.dumps(alone | {"query": [alone["query"][index]]})
    )
    (found,) = infer(episode.with_name("alone.json"), "--gate", 0.1)
    assert found["scores"] == pytest.approx(gated[index]["scores"], abs=1e-3)
