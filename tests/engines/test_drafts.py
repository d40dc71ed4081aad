"""A draft in the real vLLM. A wrong export still gives the right text, so this compares vLLM's counters."""

import json
import shlex

import pytest
import torch

from cachepipe.config.recipe import load_recipe
from cachepipe.draft.run import prepare
from cachepipe.models.lazy import materialize
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import make_collator
from cachepipe.training.sampler import ZippedCaches
from tests import tiny
from tests.commands import finish, run
from tests.engines.engines import in_vllm, start_with_vllm
from tests.engines.teachers import TEACHERS

pytestmark = pytest.mark.engines
CPU, PROMPT, REPLY, DEPTH = torch.device("cpu"), 6, 20, 3


@torch.no_grad()
def kept_by_our_unroll(draft, cache, out):
    """How many drafted tokens each verification keeps, until a reply has `REPLY` tokens."""
    job = prepare(load_recipe(flags={"train.manifests": str(cache), "train.out": str(out), "draft.init": draft}))
    materialize(objective := job.build_objective(CPU, "checked"), CPU)
    collator, kept = make_collator(objective, None, DistContext(CPU)), []
    for example in ZippedCaches.of(job.data.ledgers[0]).in_production_order(held_out=None):
        kept += [count for row, count in objective.verifications(collator([example])[0]) if row + 2 < PROMPT + REPLY]
    return kept


@pytest.mark.parametrize(("layers", "vocab_size", "engine"), [("0,2,4", 150, "vllm"), ("1,3", None, "transformers")])
def test_vllm_proposes_and_accepts_what_our_unroll_predicts(layers, vocab_size, engine, saved, cached, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    teacher = saved(**TEACHERS["llama"], num_hidden_layers=5, vocab_size=320, rope_parameters=rope)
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
    assert {0, 1, DEPTH} <= set(kept), "only a draft that is sometimes right shows anything"
    prompts = [row["input_ids"][:PROMPT] for row in rows]
    speculation = json.loads(shlex.split(ran["serve"]["vllm"])[-1])
    answer = in_vllm(teacher, speculative_config=speculation, prompts=prompts, max_tokens=REPLY)
    assert answer["replies"] == [row["input_ids"][PROMPT : PROMPT + REPLY] for row in rows]
    assert answer["counters"] == {
        "num_drafts": len(kept),
        "num_draft_tokens": DEPTH * len(kept),
        "num_accepted_tokens": sum(kept),
        "num_accepted_tokens_per_pos": [sum(count > step for count in kept) for step in range(DEPTH)],
    }
