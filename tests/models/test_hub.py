"""What export asks of the hub, and what it does when the hub fails."""

from types import SimpleNamespace

import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from onesdaug.bundle.recipe import PAPER_RECIPES, load_recipe
from onesdaug.errors import OnesdaugError
from onesdaug.models.lookup import find_models
from onesdaug.models.sources import PINS, ModelSource
from tests.support.text_models import write_text_model

SIGLIP = "google/siglip-base-patch16-224"


def status(code):
    reply = SimpleNamespace(headers={}, request=None, status_code=code)
    return HfHubHTTPError(str(code), response=reply)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `folder` under any id, but for the files in `failures`, and notes each revision."""
    state = SimpleNamespace(folder=tmp_path / "model", failures={}, revisions=set())

    def download(repository, name, revision):
        state.revisions.add(revision)
        if name in state.failures or not (state.folder / name).is_file():
            raise LocalEntryNotFoundError(name) from state.failures.get(name, status(404))
        return str(state.folder / name)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("onesdaug.models.sources.hf_hub_download", download)
    monkeypatch.setattr("onesdaug.models.sources.file_exists", lambda *a, **k: download(*a, **k))
    return state


def test_every_model_of_a_built_in_recipe_is_pinned():
    recipes = map(load_recipe, (*PAPER_RECIPES, "edge"))
    assert {spec for recipe in recipes for spec in recipe.models.values()} <= PINS.keys()


def test_the_size_is_announced_before_the_pinned_revision_is_asked_for(heard, hub):
    hub.failures["config.json"] = status(503)
    with pytest.raises(OnesdaugError):
        find_models(load_recipe("paper"))
    assert "downloads about 4,862 MB" in heard.notes[0]
    assert hub.revisions == {PINS["timm/vit_small_patch16_224.augreg_in1k"].version}


@pytest.mark.parametrize("failure", [status(503), status(429), status(403), TimeoutError("slow")])
def test_edge_is_never_exported_without_the_names_that_the_hub_failed_to_give(hub, failure):
    write_text_model("Siglip", hub.folder)
    assert find_models(load_recipe("edge")).text_tower
    hub.failures["tokenizer.json"] = failure
    with pytest.raises(OnesdaugError, match="Cannot download"):
        find_models(load_recipe("edge"))


@pytest.mark.parametrize("ask", [ModelSource.first, ModelSource.has])
def test_only_the_hubs_own_answer_shows_that_a_file_is_absent(hub, ask):
    assert not ask(ModelSource(SIGLIP, "encoder"), "optional.json")
    hub.failures["optional.json"] = status(500)
    with pytest.raises(OnesdaugError, match="Cannot download"):
        ask(ModelSource(SIGLIP, "encoder"), "optional.json")


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize(
    ("model", "lost"),
    [
        (SIGLIP, "config.json"),
        (SIGLIP, "preprocessor_config.json"),
        (SIGLIP, "model.safetensors"),
        (SIGLIP, "*"),
        ("owner/siglip", "model.safetensors"),
        ("owner/siglip", "*"),
    ],
)
def test_a_failed_download_is_not_blamed_on_a_missing_torch(hub, monkeypatch, model, lost, offline):
    write_text_model("Siglip", hub.folder)
    hub.failures = {file.name: status(403) for file in hub.folder.glob(lost)}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("onesdaug.models.lookup.start_torch", lambda: pytest.fail("needs torch"))
    cause = "HF_HUB_OFFLINE is set" if offline else "403"
    with pytest.raises(OnesdaugError, match=f"Cannot download the encoder {model}: .*{cause}"):
        find_models(load_recipe("edge").replace(encoder={"model": model}))
