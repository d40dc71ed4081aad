"""A draft in the real vLLM. A wrong export still gives the right text, so this compares vLLM's counters."""

import json
import shlex
import subprocess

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
from tests.engines.engines import in_vllm, start_with_vllm, vllm_python
from tests.engines.teachers import TEACHERS

pytestmark = pytest.mark.engines
CPU, PROMPT, REPLY, DEPTH = torch.device("cpu"), 6, 20, 3


@torch.no_grad()
def kept_by_our_unroll(draft, cache, out):
    """How many drafted tokens each verification keeps, until a reply has `REPLY` tokens."""
    job = prepare(load_recipe(flags={"train.manifests": str(cache), "train.out": str(out), "draft.init": draft}))
    materialize(objective := job.trainee.build_objective(CPU, "checked"), CPU)
    collator, kept = make_collator(objective, None, DistContext(CPU)), []
    for example in ZippedCaches.of(job.data.ledgers[0]).in_production_order(held_out=None):
        verified = objective.guesses(collator([example])[0]).verifications(objective.depth)
        kept += [count for row, count in verified if row + 2 < PROMPT + REPLY]
    return kept


@pytest.mark.parametrize(
    ("kind", "layers", "vocab_size", "engine"),
    [
        ("llama", "0,2,4", 150, "vllm"),
        ("llama", "1,3", None, "transformers"),
        ("gemma2", "0,2,4", None, "transformers"),
    ],
)
def test_vllm_proposes_and_accepts_what_our_unroll_predicts(kind, layers, vocab_size, engine, saved, cached, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    teacher = saved(kind, **TEACHERS[kind], num_hidden_layers=5, vocab_size=320, rope_parameters=rope)
    live, rows = tiny.load(teacher), []
    live.lm_head.weight.data[tiny.VOCAB :] = 0  # padding, which is never the best token
    live.save_pretrained(teacher := tmp_path / "teacher")
    tiny.tokenizer().save_pretrained(teacher)
    for prompt in torch.randint(3, tiny.VOCAB, (3, PROMPT), generator=torch.Generator().manual_seed(0)):
        ids = prompt.tolist()
        while len(ids) < PROMPT + REPLY + DEPTH:
            ids.append(int(live(torch.tensor([ids])).logits[0, -1].argmax()))
        rows.append({"input_ids": ids, "loss_mask": [0] * PROMPT + [1] * (REPLY + DEPTH)})
    flags = {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "for_draft": True, "hidden": layers}
    if engine == "vllm":
        finish(start_with_vllm("cache", teacher=teacher, out=(cache := tmp_path / "cache"), eval_fraction=0, **flags))
    else:
        cache = cached(teacher, eval_fraction=0, **flags)
    ran = run("draft", manifest=cache, out=tmp_path / "run", steps=5, lr=0.003, vocab_size=vocab_size, batch_tokens=60)

    true_states = cached(teacher, exact=True, set={"cache.hidden_dtype": "fp32", "cache.exact_dtype": "fp32"}, **flags)
    kept = kept_by_our_unroll(ran["model"], true_states, tmp_path / "unused")
    assert ({0, 1, DEPTH} if kind == "llama" else {0, DEPTH}) <= set(kept), (
        "only a draft that is sometimes right shows anything"
    )
    prompts = [row["input_ids"][:PROMPT] for row in rows]
    words = shlex.split(ran["serve"]["vllm"])
    served = {"model_impl": words[words.index("--model-impl") + 1]} if "--model-impl" in words else {}
    answer = in_vllm(teacher, speculative_config=json.loads(words[-1]), prompts=prompts, max_tokens=REPLY, **served)
    assert answer["replies"] == [row["input_ids"][PROMPT : PROMPT + REPLY] for row in rows]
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
