"""The README, the docs and the recipes, run with tiny models in place of the ones that they name."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from cachepipe.cli.main import main
from cachepipe.config.recipe import load_recipe
from docs.generate import GENERATED
from tests import shapes, tiny
from tests.commands import assignments, run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_MODEL = re.compile(r"(HuggingFaceTB|Qwen|meta-llama|ibm-granite)/(SmolLM|Qwen|Llama|granite)[\w.-]+")


def commands(text):
    lines = re.findall(r"^[# ]*cachepipe (\w.*)$", text.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def succeed(words):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == 0, (words, result.stderr)


@pytest.fixture
def workplace(data, tmp_path, monkeypatch):
    shutil.copy(data, tmp_path / "chats.jsonl")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_commands_and_the_api_pages_code_run(saved, workplace):
    found = [words for block in blocks(ROOT / "README.md", "sh") for words in commands(block)]
    assert [words[0] for words in found] == ["distill", "cache", "inspect", "train", "eval", "export"]
    tiny.write_rows(workplace / "prompts.jsonl", [{"prompt": word, "label": "other"} for word in tiny.WORDS])
    (workplace / "task.txt").write_text("Name the team.")
    found[0] += ["--steps", "2"]
    for words in found:
        succeed([HUB_MODEL.sub(str(saved()), word) for word in words])
    assert tiny.load(workplace / "runs/chats/final").config.model_type == "llama"
    names = {}
    exec(HUB_MODEL.sub(str(saved()), "\n".join(blocks(ROOT / "docs/api.md", "python"))), names)
    assert names["loss"].isfinite() and names["exported"].step == names["trained"].steps
    assert (workplace / "runs/trainer/model.safetensors").exists()
    targets = set(re.findall(r"^([\w-]+):.*##", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert (
        set(re.findall(r"(?:^|`)make ([\w-]+)", "\n".join(page.read_text() for page in PAGES), re.MULTILINE)) <= targets
    )


def test_the_guide_to_slicing_and_growing_runs(saved, workplace):
    rows = tiny.rows(8, seed=1)
    tiny.write_rows(workplace / "more.jsonl", rows)
    tiny.write_rows(workplace / "benchmark.jsonl", rows[:2])
    for words in (words for block in blocks(ROOT / "docs/reusing.md", "sh") for words in commands(block)):
        succeed([HUB_MODEL.sub(str(saved()), word) for word in words])
    found = {name: run("inspect", f"caches/{name}", quick=True) for name in ("both", "clean", "more", "short")}
    assert [each["documents"] for each in found.values()] == [32, 30, 8, 32] and found["both"]["reused_documents"] == 24


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("pipelines/*.toml")), ids=lambda path: path.stem)
def test_each_recipe_runs(path, saved, workplace):
    recipe = load_recipe(path)
    model = saved(num_hidden_layers=2 if recipe.student.quantize else 36, initializer_range=0.05)
    text = path.read_text().replace("/tmp/", f"{workplace}/").replace("s3://", f"memory://{workplace.name}-")
    text = HUB_MODEL.sub(str(model), text)
    text = re.sub(r'"(HuggingFace\w+/[\w-]+)", config = "[\w-]+"', '"chats.jsonl"', text)
    text = re.sub(
        r"/data/corpus/\*|corpus/\*\.parquet", lambda match: "chats" + ".jsonl" * ("parquet" in match[0]), text
    )
    text = re.sub(r"^(devices|devices_per_worker|device_memory|engine) = .*$", "", text, flags=re.M)  # GPUs or vLLM
    text = re.sub(r"^mlp_size = .*$", "mlp_size = 40", text, flags=re.M)
    tiny.write_rows(workplace / "chats.jsonl", tiny.rows(8))
    (workplace / "pipelines").mkdir()
    (workplace / "pipelines" / path.name).write_text(text)
    short = {"log.example_tokens": 0, "rounds.rounds": 1, "rounds.prompts": 4, "sample.max_new_tokens": 2}
    for words in commands(text):
        succeed(
            words + assignments(short | ({"train.steps": 1} if recipe.train.steps or recipe.train.max_tokens else {}))
        )
    assert (
        (workplace / recipe.train.out / "final").is_dir()
        if recipe.train.out
        else run("inspect", recipe.cache.out)["ok"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "student_gpus"), [("one-node", 8), ("cluster", 32), ("large-teacher", 8)])
def test_each_large_recipe_fits_by_its_dry_runs(name, student_gpus, saved, workplace, large_disk):
    """The models have their real shapes, and the documents their greatest length."""
    path = ROOT / f"pipelines/{name}.toml"
    recipe = load_recipe(path)
    teacher, student = (
        shapes.save_config(next(shape for shape in shapes.SHAPES if shape in model), workplace)
        for model in (recipe.teacher.model, recipe.student.model)
    )
    length = recipe.data.max_length
    data = tiny.write_rows(workplace / "long.jsonl", [{"input_ids": [5] * length, "loss_mask": [1] * length}] * 2)
    job = {"data": data, "out": workplace / "cache", "max_length": length, "eval_fraction": 0}
    settings = {"teacher.tokenizer": str(saved()), "storage.local_dir": str(workplace)}
    planned = run("cache", recipe=path, teacher=teacher, dry_run=True, gpus=8, set=settings, **job)
    assert planned["placement"]["disk_bytes"] == 0
    run("cache", teacher=saved(), top_k=1, **job)
    assert run("train", recipe=path, manifest=job["out"], student=student, dry_run=True, gpus=student_gpus)["fits"]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_a_pages_links_flags_and_settings_exist(page, tmp_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for name, *words in (words for block in blocks(page, "sh") for words in commands(block)):
        known = {flag for option in main.commands[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("--")} <= known
    for block in blocks(page, "toml"):
        (tmp_path / "recipe.toml").write_text(block)
        assert load_recipe(tmp_path / "recipe.toml").model_fields_set == set(tomllib.loads(block))


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text() == GENERATED[name](), "run: python -m docs.generate"


@pytest.mark.parametrize("name", main.commands)
def test_each_commands_help_has_an_example_that_parses(name):
    examples = commands(CliRunner().invoke(main, [name, "--help"]).stdout.partition("Example")[2])
    assert any(words[0] == name for words in examples)
    for command, *words in examples:
        assert isinstance(main.commands[command].make_context(command, words), click.Context)


@pytest.mark.slow
def test_make_cache_takes_any_path_and_publishes_the_manifest(saved, data, tmp_path):
    source, environment = shutil.copy(data, tmp_path / "my $rows `x`.jsonl"), Path(sys.prefix)
    words = ["make", "-f", ROOT / "Makefile", "-o", environment / ".base", f"VENV={environment}", "cache"]
    subprocess.run([*words, f"DATA={source}", f"TEACHER={saved()}"], cwd=tmp_path, check=True)
    assert run("inspect", tmp_path / "manifests/my $rows `x`.json")["location"] == str(tmp_path / "caches/my $rows `x`")


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_a_job_without_any_extra(saved, data, tmp_path):
    source = shutil.copytree(ROOT / "cachepipe", tmp_path / "source/cachepipe").parent
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    assert (tmp_path / "site/cachepipe/py.typed").exists() and list(tmp_path.glob("site/*.dist-info/licenses/LICENSE"))
    script = f"""
import sys
sys.path.insert(0, "site")
sys.modules |= dict.fromkeys("peft torchao s3fs starlette uvicorn tensorboard wandb triton matplotlib".split())
import cachepipe
from cachepipe.cli.main import main
assert "site" in cachepipe.__file__.split("/")
job = ["--manifest", "cache", "--student", {str(saved())!r}]
main(["cache", "--teacher", {str(saved())!r}, "--data", {str(data)!r}, "--out", "cache"], standalone_mode=False)
main(["train", *job, "--out", "run"], standalone_mode=False)
assert main(["train", *job, "--out", "other", "--lora-rank", "2"], standalone_mode=False) == 2
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0 and "pip install '.[lora]'" in ran.stderr, ran.stderr
    assert (tmp_path / "run/report.html").exists()


def test_no_vllm_server_in_the_manual_listens_on_all_addresses():
    pages = [*PAGES, *ROOT.glob("pipelines/*.*")]
    lines = [line for page in pages for line in re.findall(r"^[# ]*vllm serve .*", page.read_text(), re.MULTILINE)]
    assert lines and all("--host 127.0.0.1" in line for line in lines)
