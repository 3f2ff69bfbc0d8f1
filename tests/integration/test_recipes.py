import math
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from helpers.models import have_same_weights
from mqa_convert import convert
from mqa_convert.options import ConvertOptions
from mqa_core import InputError
from mqa_core.config.recipe import load_recipe_options, resolve_recipe
from mqa_distill import distill
from mqa_distill.options import DistillOptions
from mqa_eval import evaluate
from mqa_eval.options import EvalOptions

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_bundled_recipes_are_valid_and_chain(path):
    first, second, third = (
        options(**load_recipe_options(resolve_recipe(path.stem), options, {}))
        for options in (ConvertOptions, DistillOptions, EvalOptions)
    )
    assert (first.model, first.kv_heads) == (second.teacher, second.kv_heads) and third.teacher == first.model
    assert third.student[-1] == f"{Path(first.model).name}-kv{first.kv_heads}-distilled"
    assert "# Run: " in path.read_text()


def test_accelerate_reads_the_bundled_configs():
    assert sorted(load_config_from_file(str(path)).num_processes for path in RECIPES.glob("accelerate/*")) == [1, 8, 16]


def test_one_recipe_drives_all_three_and_the_saved_one_reproduces(tmp_path, teacher, text):
    (tmp_path / "my recipes").mkdir()
    (tmp_path / "my recipes/text.jsonl").write_bytes(text.read_bytes())
    recipe = tmp_path / "my recipes/r.yaml"
    content = (
        f"\ufeffconvert: {{model: {teacher}, kv-heads: 3, tokens: 1024, data: text.jsonl, output: small}}\r\n"
        f"distill: {{teacher: {teacher}, student: small, steps: 3, learning_rate: 3e-4, data: text.jsonl}}\r\n"
        f"eval: {{teacher: {teacher}, student: small, max_tokens: 99}}\r\n"
    )
    recipe.write_bytes(content.encode())
    assert convert(recipe=recipe, kv_heads=2).output == tmp_path / "my recipes/small"
    trained = distill(recipe=recipe)
    assert trained.learning_rate == 3e-4 and evaluate(recipe=recipe).results[0].tokens == 98
    saved = trained.output / "mqa_recipe.yaml"
    shutil.copy(text, "text.jsonl")  # An input with the saved name and hash needs no option.
    with pytest.raises(InputError, match=r"local input tiny \(hash \w+\). Give its path with --model"):
        convert(recipe=saved)
    assert have_same_weights(convert(recipe=saved, model=teacher, output="small").output, "my recipes/small")
    assert have_same_weights(distill(recipe=saved, teacher=teacher, output="b").output, trained.output)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("convert: {kv_head: 1}", "nearest is 'kv_heads'"),
        ("convrt: {}", "nearest is 'convert'"),
        ("convert: {model: m, kv_heads: 2.5}", "--kv-heads"),
        ("convert: {kv_heads: 1, kv-heads: 2}", "twice"),
        ("convert: {kv_heads: 1, kv_heads: 2}", "twice"),
        ("convert: [1]", "keys and values"),
        ("convert: {model: [a, b]}", "one value"),
        ("convert: {model: !!python/object/apply:os.getcwd []}", "Cannot read"),
        ("convert: " + "[" * 5000, "Cannot read"),
        ("convert: {seed: 2027-13-45}", "Invalid value for --seed"),
        ("a: &a [1]\nb: [*a, *a]", "unknown key"),
        ("#" * 70000, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_recipes_name_the_cause(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        convert(recipe="r.yaml")


def test_the_card_inherits_metadata_and_holds_no_local_path(source, text, tmp_path):
    (source / "README.md").write_text("---\r\nlicense: mit\r\nlanguage: [en]\r\nmodel-index: [x]\r\n---\r\nBase.")
    source = source.rename("<b>`x")
    fitted = convert(model=source, kv_heads=2, data=text, tokens=1024)
    trained = distill(teacher=source, student=fitted.output, data=text, steps=2)
    for output, drift in ((fitted.output, fitted.fit.drift), (trained.output, trained.drift_after)):
        card = (output / "README.md").read_text()
        metadata = yaml.safe_load(card.split("---")[1])
        assert (metadata["license"], metadata["language"]) == ("mit", ["en"]) and "model-index" not in metadata
        assert "6 before, 2 after" in card and f"{drift:+.3f}" in card
        assert not any(private in card for private in (str(tmp_path.parent), "train.jsonl", "<b>"))
    assert shlex.split(card.splitlines()[-1])[0] == "mqa-distill" and "mqa-convert --" in card


@pytest.mark.parametrize("value", ["1.10", "0123456", "1e5", "12:30", "no", "2027-01-07", "0x1F"])
def test_text_options_keep_their_spelling(tmp_path, value):
    (tmp_path / "r.yaml").write_text(
        f"distill:\n  revision: {value}\n  seed: 010\n  quiet: yes\n  max_grad_norm: .inf\n"
    )
    options = DistillOptions(**load_recipe_options(tmp_path / "r.yaml", DistillOptions, {"teacher": "t", "steps": 1}))
    assert (options.revision, options.seed, options.quiet, options.max_grad_norm) == (value, 10, True, math.inf)
