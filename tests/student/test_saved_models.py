"""`final/` and `best/` hold the model that was trained, or the run is refused before its first step."""

import ast
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import cachepipe
from benchmarks import architectures
from cachepipe.student import export
from cachepipe.student.objective import DistillObjective
from tests import tiny
from tests.commands import metrics, run
from tests.training.runs import before_step

pytestmark = pytest.mark.slow


@pytest.fixture
def job(saved, cached, tmp_path):
    return {"manifest": cached(), "student": saved(seed=1), "out": tmp_path / "run", "lr": 0.01, "steps": 3}


def held_out_kl(job, folder):
    return run("eval", manifest=job["manifest"], student=folder)["forward_kl"]


@pytest.mark.parametrize(
    ("kind", "way", "expected"),
    [
        ("falcon", "QAT", "refused"),
        ("mamba", "QAT", "ok"),
        ("minicpm3", "--keep-layers", "refused"),
        ("diffllama", "--keep-layers", "refused"),
        ("zamba2", "--keep-layers", "refused"),
        ("llama4_text", "LoRA", "ok"),
        ("phimoe", "LoRA", "ok"),
        ("deepseek_v4", "LoRA", "ok"),
        ("phimoe", "QAT", "ok"),
        ("git", "LoRA", "ok"),
        ("zamba2", "LoRA", "ok"),
        ("reformer", "plain", "refused"),
    ],
)
def test_an_unusual_architecture_exports_or_is_refused(kind, way, expected, cached, tmp_path):
    architectures.tiny_model(kind).save_pretrained(tmp_path / kind)
    tiny.tokenizer().save_pretrained(tmp_path / kind)
    outcome, message = architectures.outcome(tmp_path / kind, cached(), architectures.WAYS[way])
    assert outcome == expected, message


def test_pruning_renumbers_the_settings_of_single_blocks(job, saved):
    sizes = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0, "num_hidden_layers": 12}
    job["student"] = saved("gemma4_text", **tiny.GATED, **sizes)
    ran = run("train", keep_layers="0,1,2,3,4,11", **job)
    assert held_out_kl(job, ran["model"]) == pytest.approx(ran["eval_after"]["forward_kl"], rel=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1000])
def test_a_model_that_would_not_come_out_right_is_refused_before_step_1(max_tokens, job, monkeypatch):
    monkeypatch.setattr(
        export, "merged_weights", lambda _, weights: {k: -v for k, v in export.base_weights(weights).items()}
    )
    refused = run("train", lora_rank=2, set={"eval.max_tokens": max_tokens}, code=2, **job)
    assert "could not be exported" in refused.err and not metrics(job["out"])
    assert not {"best", "final", "exporting"} & {path.name for path in job["out"].iterdir()}


def test_replacing_the_students_files_in_mid_run_changes_nothing(job, tmp_path, monkeypatch):
    job["student"] = shutil.copytree(job["student"], tmp_path / "student")
    tiny.model(seed=9).save_pretrained(tmp_path / "other")
    paths = [folder / "model.safetensors" for folder in (tmp_path / "other", job["student"])]
    expected = run("train", lora_rank=2, **job | {"out": tmp_path / "undisturbed"})["eval_after"]["forward_kl"]
    before_step(monkeypatch, 2, lambda: shutil.copyfile(*paths))
    ran = run("train", lora_rank=2, **job)
    assert [held_out_kl(job, ran[key]) for key in ("model", "adapter")] == pytest.approx([expected] * 2, rel=1e-4)


def test_no_assert_does_work_or_guards_a_result():
    """`python -O` removes them, so they may only tell mypy what it cannot see."""
    for path in Path(cachepipe.__file__).parent.rglob("*.py"):
        for statement in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Assert)):
            for node in ast.walk(statement):
                assert not isinstance(node, ast.NamedExpr | ast.Eq | ast.NotEq), (path, statement.lineno)
                assert not isinstance(node, ast.Call) or ast.unparse(node.func) == "isinstance", (
                    path,
                    statement.lineno,
                )


@pytest.mark.parametrize(
    ("flags", "metric"),
    [
        ({"loss": "reverse_kl"}, "reverse_kl"),
        ({"ce_weight": 1}, "cross_entropy"),
        ({"loss": "jsd", "ce_weight": 0.25}, "loss"),
    ],
)
def test_the_best_model_is_ranked_by_what_is_trained(flags, metric, job, cached):
    run("train", eval_every=1, **job | flags | {"manifest": cached(exact=True)})
    lowest = min(metrics(job["out"], "eval"), key=lambda line: line[metric])
    best = json.loads((job["out"] / "best/best.json").read_text())
    assert best == {"step": lowest["step"], "metric": metric, "score": lowest[metric]}
    if metric == "loss":
        assert lowest["loss"] == pytest.approx(0.75 * lowest["jsd"] + 0.25 * lowest["cross_entropy"])


def test_a_score_that_is_not_finite_is_not_replaced_by_another_metric(job, monkeypatch):
    original = DistillObjective.eval_metrics

    def spoiled(self, *arguments):
        return original(self, *arguments) | {"forward_kl": torch.nan, "cross_entropy": 0.0}

    before_step(monkeypatch, 1, lambda: monkeypatch.setattr(DistillObjective, "eval_metrics", spoiled))
    run("train", eval_every=1, **job)
    assert json.loads((job["out"] / "best/best.json").read_text())["step"] == 0


@pytest.mark.parametrize(("flags", "rank"), [({}, 2), ({"lora_rank": 2}, 2), ({"lora_rank": 3}, 3)])
def test_an_adapter_as_the_student_is_trained_on(flags, rank, job, tmp_path):
    first = run("train", lora_rank=2, **job | {"out": tmp_path / "first"})
    ran = run("train", **job | flags | {"student": first["adapter"]})
    before, after = (ran[key]["forward_kl"] for key in ("eval_before", "eval_after"))
    assert after < before == pytest.approx(first["eval_after"]["forward_kl"], rel=1e-4)
    assert json.loads(Path(ran["adapter"], "adapter_config.json").read_text())["r"] == rank
    latest = run("export", job["out"], checkpoint="latest", out=tmp_path / "model")["model"]
    for folder in (ran["model"], ran["adapter"], latest):
        assert held_out_kl(job, folder) == pytest.approx(after, rel=1e-4)


def test_a_dora_adapter_gets_the_next_step(job, saved, data, tmp_path):
    config = LoraConfig(r=2, use_dora=True, target_modules=["q_proj"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(saved()), config).save_pretrained(tmp_path / "dora")
    assert "merge_and_unload" in run("cache", teacher=tmp_path / "dora", data=data, out=tmp_path / "cache", code=2).err
    assert "merge_and_unload" in run("train", code=2, **job | {"student": tmp_path / "dora"}).err


def test_renamed_tokens_name_the_setting_that_helps(job, saved):
    job["student"] = saved(swap=("<|endoftext|>", "<|im_start|>"))
    assert "set student.tokenizer" in run("train", code=2, **job).err
    assert run("train", set={"student.tokenizer": saved()}, **job)["steps"] == 3


def test_the_config_and_the_tokenizer_have_their_older_names_too(job, saved):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123.0}
    final = Path(run("train", **job | {"student": saved(rope_parameters=rope), "steps": 1})["model"])
    config = json.loads((final / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["torch_dtype"]) == (123, rope, "float32")
    assert json.loads((final / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


def test_an_attention_that_takes_no_fp32_still_trains_and_exports(job):
    def half_only(module, query, *arguments, **options):
        assert torch.is_autocast_enabled("cpu")
        return sdpa_attention_forward(module, query, *arguments, **options)

    AttentionInterface.register("half_only", half_only)
    assert run("train", keep_layers=1, set={"student.attention": "half_only", "student.dtype": "bf16"}, **job)["best"]


def test_a_generation_config_that_transformers_dislikes_is_kept(job, tmp_path):
    job["student"] = shutil.copytree(job["student"], tmp_path / "student")
    (job["student"] / "generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 0}')
    run("train", **job)
    saved = json.loads(
        Path(run("export", job["out"], out=tmp_path / "model")["model"], "generation_config.json").read_text()
    )
    assert (saved["temperature"], saved["eos_token_id"]) == (0.9, [0, 2])
