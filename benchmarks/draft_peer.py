"""Train a draft with cachepipe and with `speculators`, on the same micro-batches, taking turns at each step.

Run it where speculators 0.9 is installed. Ours reads the compact cache, and theirs gets bf16 states with the final
ones, as its own cache holds them. Reading is left out of both times. Each draft is scored by our model, on true states.
"""

from functools import partial
from itertools import islice
from types import SimpleNamespace

import torch
from transformers import LlamaConfig, Qwen3Config, get_linear_schedule_with_warmup

import cachepipe
from benchmarks import drafts, harness
from cachepipe.config.recipe import load_recipe
from cachepipe.draft.pairing import from_anchors
from cachepipe.draft.train import prepare
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import HeldOutChunks, evaluate
from cachepipe.training.trainer import Trainer

SIZES = {"hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"}
SIZES |= {"max_position_embeddings", "rope_theta", "rms_norm_eps"}
THEIR_DEFAULTS = {
    "lr": 1e-3,
    "weight_decay": 0.01,
    "muon_lr": 1e-3,
    "muon_momentum": 0.95,
    "muon_weight_decay": 0.1,
    "muon_ns_steps": 5,
    "muon_adjust_lr_fn": "match_rms_adamw",
}


def their_eagle3(shape, sizes, shared):
    from speculators.models.eagle3 import Eagle3DraftModel

    own = {"norm_before_residual": False, "fc_norm": True, "norm_output": True, "ttt_steps": shape.depth}
    return Eagle3DraftModel.from_training_args(LlamaConfig(num_hidden_layers=1, **sizes), **own, **shared)


def their_dspark(shape, sizes, shared):
    from speculators.models.dspark import DSparkDraftModel

    own = {"block_size": shape.depth, "mask_token_id": shape.mask_token_id, "markov_rank": shape.markov_rank}
    config = Qwen3Config(num_hidden_layers=shape.num_hidden_layers, **sizes)
    return DSparkDraftModel.from_training_args(config, **own, **shared)


class Peer:
    """Their model, loss, optimisers and schedule, with the method, sizes and vocabulary of our `objective`."""

    def __init__(self, objective, optimizer, steps):
        from speculators.losses import resolve_loss_config
        from speculators.train.optimizers import build_optimizers

        shape, ids, self.objective = objective.model.architecture, objective.model.token_ids.cpu(), objective
        on_gpu = objective.device.type == "cuda"
        shared = {
            "t2d": torch.zeros(shape.vocab_size, dtype=torch.bool).index_fill_(0, ids, True),
            "d2t": ids - torch.arange(len(ids)),
            "verifier_name_or_path": drafts.SMALL,
            "draft_vocab_size": len(ids),
            "target_layer_ids": [layer + 1 for layer in shape.layers],
            # Flex attention has no backward pass on a CPU.
            "draft_attn_impl": "simple_flex_attention" if on_gpu else "sdpa",
        }
        torch.manual_seed(0)
        build = {"eagle3": their_eagle3, "dspark": their_dspark}[shape.method]
        self.model = build(shape, shape.model_dump(include=SIZES), shared).to(objective.device, torch.float32)
        self.model.verifier_norm = torch.nn.Identity()  # our final states are already normalised
        loss = partial(resolve_loss_config, implementation="fused" if on_gpu else "eager")
        self.keywords = {"loss_config": loss("kl_div")}  # its default for both methods
        self.keywords |= {"ttt_steps": shape.depth} if shape.method == "eagle3" else {"tv_loss_fn": loss("tv")["tv"][0]}
        self.optimizers = build_optimizers(self.model, SimpleNamespace(optimizer=optimizer, **THEIR_DEFAULTS))
        self.schedules = [get_linear_schedule_with_warmup(each, steps // 100, steps) for each in self.optimizers]

    def train_step(self, batches):
        for batch in batches:
            with self.objective.autocast():
                loss = self.model(**batch, **self.keywords)[1]
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def their_batch(batch, by_source, objective):
    """Pack our micro-batch's documents. EAGLE's are shifted by their own function, and DSpark gets as many anchors."""
    from speculators.models.eagle3.data import shift_batch

    shape, parts = objective.model.architecture, []
    for number, document in enumerate(by_source[source] for source in batch.sources):
        length = len(document.input_ids)
        fields = {
            "input_ids": document.input_ids,
            "hidden_states": torch.cat([document.hidden[str(layer)] for layer in shape.layers], 1).to(objective.dtype),
            "verifier_last_hidden_states": document.hidden["final"].to(objective.dtype),
            "loss_mask": document.loss_mask,
            "lengths": torch.tensor([length]),
            "position_ids": torch.arange(length),
        }
        fields = shift_batch(fields) if shape.method == "eagle3" else fields
        parts.append(fields | {"document_ids": torch.full((len(fields["input_ids"]),), number)})
    packed = {
        name: torch.cat([each[name] for each in parts])[None].to(objective.device) for name in {*parts[0]} - {"lengths"}
    }
    if anchors := objective.settings.anchors:
        packed["max_anchors"] = len(from_anchors(batch, shape.depth, anchors).drafting)
    return packed


def measure(options, work):
    device, name = options.device, "-everything" * options.learn_prompts
    learned = {"learn": "everything", "max_rows": 100} if options.learn_prompts else {}
    compact = work.cache(f"compact{name}", **learned)
    full = work.cache(f"true{name}", **learned)
    flags = work.settings(options.method, compact) | ({"optimizer.name": options.ours} if options.ours else {})
    trainer = Trainer(prepare(load_recipe(flags=flags)), DistContext(device))
    ours, steps = trainer.objective.model, trainer.loader.expected_steps
    by_source = {document.source: document for document in cachepipe.open_cache(full.location)}
    peers = {name: Peer(trainer.objective, name, steps) for name in options.optimizers}

    seconds, peaks, tokens = {name: [] for name in ("ours", *peers)}, {name: [] for name in ("ours", *peers)}, 0
    for step, batch in enumerate(islice(trainer.loader.batches(0), steps), 1):
        theirs = [their_batch(each, by_source, trainer.objective) for each in batch.micro_batches]
        lr, tokens = trainer.learning_rate(step, batch.progress)[0], tokens + batch.tokens
        steppers = {"ours": partial(trainer.train_step, batch.micro_batches, step=step, lr=lr)}
        steppers |= {name: partial(peer.train_step, theirs) for name, peer in peers.items()}
        for name in list(steppers)[:: -1 if step % 2 else 1]:
            if step % 8 in (1, 2):  # measuring memory returns the heap to the system, which would slow a timed step
                peaks[name].append(harness.peak_bytes(steppers[name], device))
            else:
                seconds[name].append(harness.timed(steppers[name], device))

    def scores():
        chunks = HeldOutChunks(trainer.loader, trainer.collator, trainer.dist)
        return evaluate(trainer.objective, chunks, trainer.dist).metrics

    own = scores()
    harness.report("bytes a token, ours", compact.shard_bytes / compact.tokens, note=f"{tokens} tokens")
    harness.report("bytes a token, theirs", 2 * (len(ours.architecture.layers) + 1) * ours.architecture.hidden_size)
    harness.report("tokens/s, ours", [tokens / steps / each for each in seconds["ours"]])
    for name, peer in peers.items():
        harness.report(f"speed against {name}", harness.ratios(seconds[name], seconds["ours"]), at_least=1.3)
        mine, other = (max(peaks[each][1:]) for each in ("ours", name))  # the first step makes the optimiser's state
        note = f"{mine / 1e6:.0f} MB against {other / 1e6:.0f} MB"
        harness.report(f"a step's peak memory against {name}", mine / other, at_most=1, note=note)
        ours.load_state_dict({key: peer.model.state_dict()[key] for key in ours.state_dict()})
        found = scores()
        for metric in ("accepted_length", "greedy_acceptance_1", "sampled_acceptance_1"):
            note = f"{own[metric]:.4f} against {found[metric]:.4f}"
            harness.report(f"{metric} against {name}", own[metric] / found[metric], at_least=1, note=note)


def main():
    parser = harness.parser(__doc__)
    drafts.add_arguments(parser)
    parser.add_argument("--method", choices=["dspark", "eagle3"], default="dspark")
    parser.add_argument("--ours", choices=["adamw", "muon"], help="our optimiser, if not the method's default")
    parser.add_argument("--optimizers", nargs="+", choices=["adamw", "muon"], default=["adamw", "muon"])
    parser.add_argument(
        "--learn-prompts", action="store_true", help="learn every token of 100 chats, so none is skipped"
    )
    options = parser.parse_args()
    harness.describe(options.device)
    with drafts.opened(options) as work:
        measure(options, work)


if __name__ == "__main__":
    main()
