"""`--choices` and `--json-schema`: the replies, and the targets that they shape."""

import json
import math

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import cachepipe
from cachepipe.config.data import RenderSettings
from cachepipe.config.recipe import load_recipe
from cachepipe.config.training import SampleSettings
from cachepipe.core.grammar import Constraint, Grammars
from cachepipe.core.targets import Targets
from cachepipe.data import Chat, Message, Row
from cachepipe.models.backbone import Backbone
from cachepipe.models.generation import generate
from cachepipe.sampling.constraints import PromptGrammars, ReplyRule
from tests import tiny
from tests.commands import contents, metrics, run
from tests.on_policy.test_sampled_replies import lines
from tests.producers.teacher.stand_ins import pooling_vllm, sglang
from tests.sampling.constrained import CHOICES, END, SCHEMA, SCHEMA_REPLIES, assert_masked, masked_probs, schema_file

PROMPTS = [{"prompt": f"Is it {'so ' * n}?"} for n in range(6)]


@pytest.fixture
def job(saved, tmp_path):
    return {"teacher": saved(), "data": tiny.write_rows(tmp_path / "in.jsonl", PROMPTS), "out": tmp_path / "out.jsonl"}


@pytest.fixture(scope="module")
def chosen(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chosen")
    data = tiny.write_rows(folder / "in.jsonl", PROMPTS)
    run("sample", teacher=saved(), data=data, out=folder / "out.jsonl", choices=",".join(CHOICES), samples=2)
    return folder / "out.jsonl"


@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])  # our decoder with a soft cap, and transformers' `generate`
@pytest.mark.parametrize("rule", ["choices", "json_schema"])
def test_greedy_replies_and_targets_equal_a_dense_masked_pass(kind, rule, job, saved, tmp_path):
    given, replies = (CHOICES, CHOICES) if rule == "choices" else (schema_file(tmp_path, SCHEMA), SCHEMA_REPLIES)
    teacher = {"teacher": saved(kind), "set": {"teacher.system_prompt": "Choose."}}
    assert run("sample", temperature=0, **job | teacher | {rule: given})["documents"] == 6
    assert {line["messages"][-1]["content"] for line in lines(job["out"])} <= set(replies)
    ran = run("cache", data=job["out"], out=tmp_path / "cache", **teacher)
    assert ran["altered"] == {"constrained_reply": 6} and not ran["unread"]
    assert_masked(tmp_path / "cache", tiny.model(kind), replies, greedy=True)
    assert f"sample.{rule}" in run("sample", temperature=0, code=2, **job | teacher).err


@pytest.mark.parametrize(
    "flags", [{"tail": "bucket", "temperature": 2.0}, {"set": {"cache.codec": "sparse/1"}}], ids=str
)
def test_every_kind_of_sparse_target_is_masked(flags, chosen, saved, tmp_path):
    with pooling_vllm(saved()) as url:
        run("cache", teacher=saved(), data=chosen, out=tmp_path / "cache", server=url, **flags)
    assert_masked(tmp_path / "cache", tiny.model(), CHOICES, flags.get("temperature", 1.0))


def test_log_probabilities_are_renormalised_over_the_allowed_tokens_that_are_listed(chosen, saved, tmp_path):
    flags = {"teacher": saved(), "data": chosen, "tail": "bucket"}
    with sglang(saved()) as url:
        run("cache", out=tmp_path / "all", server=url, top_k=tiny.VOCAB, **flags)
        run("cache", out=tmp_path / "few", server=url, top_k=2, **flags)
    assert_masked(tmp_path / "all", tiny.model(), CHOICES)
    for document in cachepipe.open_cache(tmp_path / "few"):
        found = document.targets.dense()
        assert not found[masked_probs(tiny.model(), document, CHOICES) == 0].any()
        torch.testing.assert_close(found.sum(1), torch.ones(len(found)))


def test_a_student_trains_on_masked_targets_beside_plain_ones(chosen, saved, data, cached, tmp_path):
    run("cache", teacher=saved(), data=[chosen, data], out=tmp_path / "cache")
    plain = {each[0]: each[2:] for each in contents(cached())}
    for source, _, ids, mask, probs in contents(tmp_path / "cache")[12:]:
        assert (ids, mask) == plain[source][:2]
        assert (torch.tensor(probs) - torch.tensor(plain[source][2])).abs().sum(1).mean() < 0.01
    run("train", manifest=tmp_path / "cache", student=saved(seed=1), steps=2, out=tmp_path / "run")
    assert all(math.isfinite(line["loss"]) for line in metrics(tmp_path / "run"))


def test_free_text_follows_the_schema_and_has_no_other_properties(job, tmp_path):
    properties = {"name": {"type": "string", "maxLength": 3}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": ["name", "ok"]}
    run("sample", json_schema=schema_file(tmp_path, schema), max_new_tokens=80, **job)
    finished = [line for line in lines(job["out"]) if line["finish_reason"] == "stop"]
    assert len(finished) >= 3
    for line in finished:
        jsonschema.validate(json.loads(line["messages"][-1]["content"]), schema | {"additionalProperties": False})
    assert run("cache", teacher=job["teacher"], data=job["out"], out=tmp_path / "cache")["documents"] == 6


def test_a_reply_keeps_its_place_in_the_grammar_when_its_batch_pauses():
    backbone = Backbone(tiny.model("gpt2", max_position_embeddings=20), torch.device("cpu"))
    grammar = Grammars(tiny.tokenizer()).compile(Constraint((END,), ((5, 6, 7, 8, 9, 10),)))
    prompts = [torch.arange(5, 5 + length).numpy() for length in (17, 4)]
    options = {"max_length": 20, "eos_ids": [END], "vocab_size": tiny.VOCAB, "grammars": [None, grammar]}
    assert generate(backbone, prompts, [(0,), (1,)], SampleSettings(), **options)[1].ids.tolist() == [
        5,
        6,
        7,
        8,
        9,
        10,
        END,
    ]


def test_a_choice_has_the_tokens_that_the_template_gives_it():
    tokens = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "no", "Ġno"]
    core = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, [("n", "o"), ("Ġ", "no")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(tiny.SPECIAL)
    template = tiny.TEMPLATE.replace("{{ m.role }}\n", "{{ m.role }}: ").replace("assistant\n", "assistant:")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)
    row = Row("rows", 1, (), Chat((Message("user", "Well?"),)))
    grammar = PromptGrammars(ReplyRule(("no", "not")), tokenizer, RenderSettings(), [END]).of(row)
    assert [[tokens[id_] for id_ in ids] for ids in grammar.constraint.choice_ids] == [["Ġno"], ["Ġno", "t"]]


@pytest.mark.parametrize("older_is_masked", [True, False])
def test_reuse_never_mixes_masked_and_plain_targets(older_is_masked, chosen, saved, tmp_path):
    free = tiny.write_rows(tmp_path / "free.jsonl", [line | {"reply_constraint": None} for line in lines(chosen)])
    old, new = (chosen, free) if older_is_masked else (free, chosen)
    run("cache", teacher=saved(), data=old, out=tmp_path / "old")
    run("select", tmp_path / "old", out=tmp_path / "selected", max_length=400)
    run("cache", teacher=saved(), data=new, out=tmp_path / "fresh")
    for name in ("old", "selected"):
        ran = run("cache", teacher=saved(), data=new, out=tmp_path / f"{name}-reused", reuse=tmp_path / name)
        assert not ran["reused_documents"] and contents(ran["location"]) == contents(tmp_path / "fresh")


def test_what_cannot_hold_a_constraint_is_refused(chosen, job, saved, tmp_path):
    flags = {"teacher": saved(), "out": tmp_path / "refused", "code": 2}
    assert "Leave out --exact" in run("cache", data=chosen, exact=True, **flags).err
    run("cache", teacher=saved(), data=chosen, out=tmp_path / "tokens", tokens_only=True)
    assert "does not store the constraint" in run("cache", like=tmp_path / "tokens", **flags).err
    live = {"manifest": tmp_path / "tokens", "student": saved(), "teacher": saved(), "split": "all"}
    assert "does not store the constraint" in run("eval", code=2, **live).err
    rounds = {"student": saved(seed=1), "data": job["data"], "set": {"sample.choices": "a,b"}}
    assert "cannot constrain" in run("rounds", **flags | rounds).err
    assert "two different" in run("sample", choices="yes,yes", code=2, **job).err
    unique = schema_file(tmp_path, {"type": "array", "uniqueItems": True})
    assert "uniqueItems" in run("sample", json_schema=unique, code=2, **job).err
    assert not flags["out"].exists() and not job["out"].exists()


def test_an_edited_line_is_dropped(chosen, saved, tmp_path):
    first, second, *_ = lines(chosen)
    first["reply_constraint"]["choice_ids"] = [[5], [6]]
    data = tiny.write_rows(tmp_path / "edited.jsonl", [first, second])
    assert run("cache", teacher=saved(), data=data, out=tmp_path / "cache")["dropped"] == {"breaks_constraint": 1}


def test_the_default_gradient_against_ruled_out_tokens_is_the_dense_one(chosen, saved, tmp_path):
    run("cache", teacher=saved(), data=chosen, out=tmp_path / "cache", eval_fraction=0)
    job = {"manifest": tmp_path / "cache", "student": saved(seed=1), "batch_tokens": 400}
    for name, given in {"default": {}, "chosen": {"loss.control_variate": True}}.items():
        run("train", **job, steps=1, out=tmp_path / name, set={"log.example_tokens": 0} | given)
        run("train", **job, steps=2, out=tmp_path / name, set={"log.example_tokens": 0})  # it resumes as it began

    student, ruled_out = torch.linspace(0, 4, 300), torch.arange(300) % 3 == 0  # more than top_k tokens are allowed
    targets = Targets.from_logits(student.masked_fill(ruled_out, -math.inf).expand(8, -1), top_k=16)

    def share_of_dense(name):
        logits, loss = student.repeat(8, 1).requires_grad_(), load_recipe(tmp_path / name / "recipe.toml").loss
        cachepipe.sparse_kl(logits, torch.eye(300), targets, control_variate=loss.control_variate).backward()
        return float(logits.grad.mean(0)[ruled_out].sum() / student.softmax(0)[ruled_out].sum())

    assert share_of_dense("default") == pytest.approx(1, abs=1e-4) and share_of_dense("chosen") < 0.5
