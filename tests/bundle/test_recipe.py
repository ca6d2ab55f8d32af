import pytest

from onesdaug.bundle.recipe import load_recipe
from onesdaug.errors import InputError


def test_the_paper_recipe_has_the_papers_values():
    recipe = load_recipe("paper")
    run = recipe.defaults
    assert (run.noise, run.schedule_steps, run.guidance, run.adapter_scale) == (0.7, 20, 9, 0.8)
    assert (run.original_weight, recipe.generator.size, recipe.generator.prompt) == (0.5, 512, "")


@pytest.mark.parametrize(("size", "sides"), [(512, [84, 128]), (384, [84, 96]), (256, [64])])
def test_upscaler_sizes_shrink_with_the_generator(size, sides):
    assert load_recipe("paper").replace(generator={"size": size}).upscaler_sides == sides


def test_a_file_changes_the_paper_recipe_and_its_paths_start_beside_it(tmp_path):
    (tmp_path / "vit").mkdir()
    path = tmp_path / "mine.toml"
    path.write_text('[encoder]\nmodel = "vit"\n[defaults]\nviews = 3', encoding="utf-8-sig")
    recipe = load_recipe(path)
    assert (recipe.name, recipe.encoder.model) == ("mine", str(tmp_path / "vit"))
    assert (recipe.defaults.views, recipe.defaults.guidance) == (3, 9)
    assert recipe.adapter.model == "h94/IP-Adapter"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[defaults]\nguidence = 3", "defaults: unknown field 'guidence'; did you mean 'guidance'"),
        ("[defaults]\nnoise = 1.5", r"defaults.noise: .* \(got 1.5\)"),
        ("[defaults]\nnoise = nan", "defaults.noise"),
        ("encoder = 'x'", "encoder"),
        ("extends = 'other'", "paper, pocket"),
        ("version = 2", "upgrade onesdaug"),
        ("[defaults", "TOML"),
        ('[encoder]\nmodel = "C:\\models"', "not valid TOML.*forward slashes"),
        ('[encoder]\nmodel = "models\\new"', r"model reads as 'models\\new'.*forward slashes"),
        ('[adapter]\nweights = "models\\base.bin"', "weights reads as.*forward slashes"),
        ("", "is empty"),
    ],
)
def test_a_fault_is_given_with_its_place(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.toml")
