"""Drafts in the real vLLM. A wrong export still gives the right text, so this compares its states and its counters."""

import json
import subprocess
from dataclasses import dataclass, field

import pytest
import torch

from cachepipe.config.recipe import load_recipe
from cachepipe.draft.train import prepare
from cachepipe.engines.drafting import VLLM_NATIVE
from cachepipe.models.lazy import materialize
from cachepipe.training.data.sampler import ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import make_collator
from tests import tiny
from tests.commands import finish, run
from tests.engines.engines import drafts_in_vllm, start_with_vllm, vllm_python
from tests.engines.teachers import TEACHERS

pytestmark = pytest.mark.engines
CPU, PROMPT, REPLY, DEPTH, PADDED = torch.device("cpu"), 6, 20, 3, 320
EXACT = {"exact": True, "set": {"cache.hidden_dtype": "fp32", "cache.exact_dtype": "fp32"}}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
BOTH_WAYS = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 2, "is_causal": False}


@dataclass(frozen=True)
class Case:
    method: str
    teacher: str  # vLLM runs Gemma 2 with transformers' code
    teacher_vocab_size: int
    vocab_size: int | None  # by default the tokenizer's, which is the whole unless the teacher's is padded
    steps: int
    layers: str = "0,2,4"
    engine: str = "transformers"  # that makes its cache
    changes: dict = field(default_factory=dict)  # to the config of its first export, from which it trains on


CASES = {
    "eagle3, reduced": Case("eagle3", "llama", PADDED, 150, 5, engine="vllm"),
    "eagle3, two layers": Case("eagle3", "llama", PADDED, None, 5, layers="1,3"),
    "eagle3, gemma2": Case("eagle3", "gemma2", PADDED, None, 5),
    "dspark, reduced, a window both ways": Case("dspark", "llama", PADDED, 150, 10, changes=BOTH_WAYS),
    "dspark, whole, gemma2": Case("dspark", "gemma2", tiny.VOCAB, None, 16),
    "dflash, reduced, gemma2": Case("dflash", "gemma2", PADDED, 150, 6),
    "dflash, whole, one sliding block": Case("dflash", "llama", tiny.VOCAB, None, 10, layers="1,3", changes=MIXED),
}


@dataclass(frozen=True)
class Trained:
    """A draft, and what it does by our own account."""

    command: str
    texts: list[list[int]]  # each prompt with the teacher's greedy reply
    kept: list[int]  # how many guesses each verification keeps, until a reply has `REPLY` tokens
    states: torch.Tensor  # [N, H]: of those guesses


def teacher_and_texts(case, saved, folder):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    sizes = {"num_hidden_layers": 5, "vocab_size": case.teacher_vocab_size, "rope_parameters": rope}
    live = tiny.load(saved(case.teacher, **TEACHERS[case.teacher], **sizes))
    live.lm_head.weight.data[tiny.VOCAB :] = 0  # padding, which is never the best token
    live.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    ids = torch.randint(3, tiny.VOCAB, (3, PROMPT), generator=torch.Generator().manual_seed(0))
    while ids.shape[1] < PROMPT + REPLY + DEPTH:
        ids = torch.cat([ids, live(ids).logits[:, -1:].argmax(2)], 1)
    return folder, ids.tolist()


def trained(case, saved, cached, folder):
    teacher, texts = teacher_and_texts(case, saved, folder / "teacher")
    rows = [{"input_ids": ids, "loss_mask": [0] * PROMPT + [1] * (REPLY + DEPTH)} for ids in texts]
    flags = {"data": tiny.write_rows(folder / "rows.jsonl", rows), "for_draft": True, "hidden": case.layers}
    if case.engine == "vllm":
        finish(start_with_vllm("cache", teacher=teacher, out=(cache := folder / "cache"), eval_fraction=0, **flags))
    else:
        cache = cached(teacher, eval_fraction=0, **flags)
    job = {"manifest": cache, "lr": 0.003, "batch_tokens": 60, "method": case.method, "vocab_size": case.vocab_size}
    job |= {} if case.method == "eagle3" else {"blocks": 2, "depth": DEPTH}
    # With this loss and optimiser, each case's steps give a draft that is sometimes right and sometimes wrong.
    job |= {"loss": "tv" if case.method == "dspark" else "kl", "set": {"optimizer.name": "adamw"}}
    if case.changes:
        run("draft", out=folder / "first", steps=1, **job)
        config = folder / "first/final/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | case.changes))
        job["init"] = config.parent
    ran = run("draft", out=folder / "run", steps=case.steps, **job)
    ours = verified(ran["model"], cached(teacher, **EXACT, **flags), folder / "unused")
    return Trained(ran["serve"]["vllm"], texts, *ours)


@torch.no_grad()
def verified(draft, cache, out):
    """Returns `kept` and `states`. After a wrong guess, EAGLE 3 reads that guess in vLLM, and the text's token here."""
    job = prepare(load_recipe(flags={"train.manifests": str(cache), "train.out": str(out), "draft.init": draft}))
    materialize(objective := job.trainee.build_objective(CPU, "checked"), CPU)
    collator, calls, kept, states = make_collator(objective, None, DistContext(CPU)), [], [], []
    objective.model.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs[2].drafting, outputs)))
    shape = objective.model.architecture
    for example in ZippedCaches.of(job.data.ledgers[0]).in_production_order(held_out=None):
        for row, count in objective.guesses(collator([example])[0]).verifications(DEPTH):
            if row + 2 < PROMPT + REPLY:
                (drafting, outputs), steps = calls[-1], count + 1 if shape.method == "eagle3" else DEPTH
                states.append(outputs[:steps, drafting.tolist().index(row), : shape.hidden_size])
                kept.append(count)
    return kept, torch.cat(states)


@pytest.fixture(scope="module")
def drafts(saved, cached, tmp_path_factory):
    return {name: trained(case, saved, cached, tmp_path_factory.mktemp("draft")) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def answers(drafts):
    return drafts_in_vllm(
        {
            name: {"command": each.command, "prompts": [ids[:PROMPT] for ids in each.texts], "max_tokens": REPLY}
            for name, each in drafts.items()
        }
    )


@pytest.mark.parametrize("name", CASES)
def test_vllm_computes_proposes_and_accepts_what_we_predict(name, drafts, answers):
    ours, answer, kept = drafts[name], answers[name], drafts[name].kept
    assert isinstance(answer, dict), answer
    assert ({0, 1, DEPTH} if CASES[name].teacher == "llama" else {0, DEPTH}) <= set(kept), (
        "only a draft that is sometimes right shows anything"
    )
    assert answer["replies"] == [ids[PROMPT : PROMPT + REPLY] for ids in ours.texts]
    # vLLM drafts for several replies at once, so each of our states is compared with the nearest of its own.
    errors = (ours.states[:, None] - torch.tensor(answer["states"])).norm(dim=2).amin(1) / ours.states.norm(dim=1)
    print(f"Largest relative error of {len(errors)} states: {errors.max():.1g}")
    assert errors.max() < 1e-4
    assert answer["counters"] == {
        "num_drafts": len(kept),
        "num_draft_tokens": DEPTH * len(kept),
        "num_accepted_tokens": sum(kept),
        "num_accepted_tokens_per_pos": [sum(count > step for count in kept) for step in range(DEPTH)],
    }


def test_vllm_has_eagle_3_for_the_architectures_that_we_list():
    script = """if True:
        import sys
        from vllm import ModelRegistry
        from vllm.model_executor.models.interfaces import SupportsEagle3
        for name in sys.argv[1:]:
            try:
                print("class", name, SupportsEagle3 in ModelRegistry.models[name].load_model_cls().mro())
            except ModuleNotFoundError:  # such as torchvision
                pass
    """
    names = [*sorted(VLLM_NATIVE), "Gemma2ForCausalLM"]
    output = subprocess.run([*vllm_python(), "-c", script, *names], capture_output=True, text=True, check=False)
    found = dict(line.split()[1:] for line in output.stdout.splitlines() if line.startswith("class "))
    assert [name for name in found if found[name] == "False"] == ["Gemma2ForCausalLM"], output.stderr
    assert len(found) > len(names) / 2
