"""Drafts in the layouts that others publish. Each expected reading is from the source of vLLM 0.33."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import cachepipe
from cachepipe.cache.format.records import ASSETS, dump_record
from cachepipe.draft.eagle3 import attention
from cachepipe.draft.files import SavedDraft
from cachepipe.draft.layers import Rope
from cachepipe.draft.methods import METHODS, method_of
from cachepipe.errors import InputError
from tests import tiny
from tests.commands import run, weights
from tests.draft import reference
from tests.draft.test_objective import EXACT, built, reference_scores

FULL, SLIDING = "full_attention", "sliding_attention"
WIDTH, HEAD, PADDED, MASK = 32, 8, 320, 300
SIZES = {"hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": HEAD, "vocab_size": PADDED, "max_position_embeddings": 512, "model_type": "qwen3"}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
MIXED = {"layer_types": [SLIDING, FULL], "sliding_window": 5}


def z_lab(table=(), **changes):
    table = {"mask_token_id": MASK, "target_layer_ids": [0, 1, 2]} | dict(table)
    own = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 2, "block_size": 4, "dflash_config": table}
    return SIZES | own | {"rope_theta": 1e6, "rope_scaling": None, "sliding_window": None} | changes


def deepspec(**changes):
    own = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 2, "block_size": 4, "mask_token_id": MASK}
    heads = {"markov_rank": 4, "enable_confidence_head": True, "confidence_head_with_markov": True}
    return SIZES | own | heads | {"target_layer_ids": [0, 1, 2]} | changes


def deepspec_eagle(**changes):
    own = {"architectures": ["Qwen3Eagle3Model"], "num_hidden_layers": 1, "ttt_length": 4, "layer_types": [FULL]}
    return SIZES | own | {"target_layer_ids": [0, 1, 2]} | changes


def speculators(method, blocks=(), **changes):
    blocks = SIZES | {"num_hidden_layers": 1 if method == "eagle3" else 2} | dict(blocks)
    config = {"speculators_model_type": method, "architectures": ["Speculator"], "transformer_layer_config": blocks}
    config |= {"speculators_config": {"proposal_methods": [{"speculative_tokens": 5}]}, "draft_vocab_size": PADDED}
    if method == "eagle3":
        return config | {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]} | changes
    own = {"aux_hidden_state_layer_ids": [1, 2, 3], "block_size": 6, "mask_token_id": MASK, "markov_rank": 4}
    return config | own | changes


def read(config):
    return METHODS[method_of(config)].architecture_type.from_config(config, [7])


def random_weights(*, is_eagle, qk_norm=True, more=()):
    """The tensors that all drafts of a kind have, and `more`, as a name and a shape each."""
    inputs = 2 * WIDTH if is_eagle else WIDTH
    block = {"self_attn.q_proj": (WIDTH, inputs), "self_attn.o_proj": (WIDTH, WIDTH), "mlp.down_proj": (WIDTH, 24)}
    block |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (2 * HEAD, inputs))
    block |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (24, WIDTH))
    block |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,))
    block |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") if qk_norm else (), (HEAD,))
    shapes = {f"layers.{number}.{name}": shape for number in range(2 - is_eagle) for name, shape in block.items()}
    shapes |= {"layers.0.hidden_norm" if is_eagle else "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    shapes |= {"fc": (WIDTH, 3 * WIDTH), **dict(more)}
    generator = torch.Generator().manual_seed(0)
    return {
        f"{name}.weight": (len(shape) == 1) + 0.1 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }


def publish(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def tables_of(teacher):
    live = tiny.load(teacher)
    return {"embed_tokens.weight": live.get_input_embeddings().weight, "lm_head.weight": live.lm_head.weight}


@pytest.fixture(scope="module")
def padded(saved):
    return saved(num_hidden_layers=4, vocab_size=PADDED)


@pytest.fixture
def job(cached, padded, tmp_path):
    return {
        "manifest": cached(padded, for_draft=True),
        "out": tmp_path / "run",
        "steps": 1,
        "lr": 0,
        "batch_tokens": 60,
    }


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (z_lab(), {"layers": (0, 1, 2), "depth": 3, "sample_from_anchor": False, "mask_token_id": MASK}),
        (z_lab(eagle_aux_hidden_state_layer_ids=[9, 3]), {"layers": (2, 8)}),
        (z_lab({"target_layer_ids": None}, num_target_layers=36, num_hidden_layers=5), {"layers": (1, 9, 17, 25, 33)}),
        (z_lab({"target_layer_ids": None}, num_target_layers=36, num_hidden_layers=1), {"layers": (18,)}),
        (z_lab(head_dim=None, rope_theta=None), {"head_dim": 128, "rope_theta": 1e4}),
        (z_lab(rope_scaling={"type": "yarn", "factor": 8.0}, max_position_embeddings=64), {"rope_scaling": YARN}),
        (deepspec(), {"layers": (0, 1, 2), "depth": 4, "sample_from_anchor": True}),
        (deepspec(sample_from_anchor=False, dspark_bonus_anchor=True), {"depth": 3, "sample_from_anchor": False}),
        (deepspec(rope_parameters=LLAMA3 | {"rope_theta": 5e5}), {"rope_scaling": LLAMA3, "rope_theta": 5e5}),
        (deepspec_eagle(), {"layers": (0, 1, 2), "depth": 4, "qk_norm": True, "norm_before_residual": False}),
        (deepspec_eagle(architectures=["LlamaForCausalLMEagle3"]), {"qk_norm": False}),
        (deepspec_eagle(layer_types=[SLIDING], sliding_window=5), {"sliding_window": None}),
        (deepspec_eagle(eagle_config={"norm_before_fc": True}), {"norm_before_fc": True}),
        (speculators("eagle3"), {"layers": (0, 1, 2), "depth": 5, "norm_before_residual": True, "rope_theta": 1e6}),
        (
            speculators("eagle3", {"model_type": "llama", "sliding_window": 5}),
            {"qk_norm": False, "sliding_window": None},
        ),
        (speculators("eagle3", eagle_aux_hidden_state_layer_ids=None), {"layers": (7,)}),
        (speculators("dflash"), {"layers": (0, 1, 2), "depth": 5, "rope_theta": 1e6}),
        (speculators("dspark"), {"depth": 5, "sample_from_anchor": False}),
        (speculators("dspark", sample_from_anchor=True), {"depth": 6}),
        (
            speculators("dflash", {"rope_parameters": {FULL: YARN, SLIDING: {"rope_theta": 50.0}}}),
            {"rope_scaling": None, "rope_theta": 50},
        ),
    ],
)
def test_a_config_is_read_as_vllm_reads_it_and_survives_an_export(config, expected):
    found = read(config)
    assert found.model_dump(include=set(expected)) == expected
    assert read(found.config("float32")) == found


@pytest.mark.parametrize(
    ("config", "expected", "is_as_trained"),
    [
        (z_lab(), [(None, False), (None, False)], True),
        (z_lab(**MIXED), [(5, True), (None, False)], True),
        (z_lab({"causal": False}, **MIXED), [(5, False), (None, False)], True),
        (z_lab({"causal": False}, is_causal=True, **MIXED), [(5, True), (None, True)], True),
        (z_lab({"use_swa": True, "swa_window_size": 9}), [(9, False), (9, False)], True),
        (z_lab(use_sliding_window=True, sliding_window=5, max_window_layers=1), [(None, False), (5, True)], True),
        (speculators("dflash", MIXED, sliding_window_non_causal=True), [(5, False), (None, False)], True),
        (speculators("dflash", MIXED, sliding_window_non_causal=False), [(5, True), (None, True)], False),
        (speculators("dspark", MIXED, sliding_window_non_causal=False), [(5, True), (None, False)], True),
        (speculators("dspark", MIXED, sliding_window_non_causal=True), [(5, True), (None, False)], False),
    ],
)
def test_windows_and_causality_are_vllms(config, expected, is_as_trained):
    found = read(config)
    for each in (found, read(found.config("float32"))):
        assert [each.visibility(block) for block in range(2)] == expected
    assert (found.caution(config) is None) == is_as_trained


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (z_lab(architectures=["DFlash2DraftModel"]), "DFlash 2"),
        (speculators("dflash2"), "DFlash 2"),
        (speculators("xpress"), "XPress"),
        (z_lab(architectures=["Qwen3XPressModel"]), "XPress"),
        (speculators("peagle"), "P-EAGLE"),
        (deepspec(architectures=["Gemma4DSparkModel"]), "Gemma"),
        (deepspec_eagle(architectures=["Gemma4Eagle3Model"]), "Gemma"),
        (z_lab(architectures=["DFlashLagunaForCausalLM"]), "DFlashLagunaForCausalLM"),
        (z_lab({"projector_type": "domino"}), "domino"),
        (z_lab({"attention_sink_bias": True}), "attention sinks"),
        (z_lab({"attention_value_scale": 0.7}), "scaled values"),
        (z_lab({"target_layer_ids": None}), "no 'target_layer_ids'"),
        (z_lab({"target_layer_ids": [0, 1, 1]}), "twice"),
        (z_lab(is_neox_style=False), "interleaved RoPE"),
        (z_lab(rope_scaling={"rope_type": "longrope"}), "longrope RoPE"),
        (z_lab(rope_parameters={FULL: YARN, SLIDING: LLAMA3}), "differs between blocks"),
        (z_lab(partial_rotary_factor=0.5), "only some channels"),
        (z_lab(layer_types=[SLIDING, FULL]), "no sliding_window"),
        (speculators("dflash", sample_from_anchor=True), "anchor's slot"),
        (speculators("eagle3", {"num_hidden_layers": 2}), "several blocks"),
        (deepspec(dspark_bonus_anchor=True), "dspark_bonus_anchor"),
        (deepspec(markov_head_type="rnn"), "rnn Markov head"),
        (deepspec(), "markov_w1.weight is missing"),
        (z_lab(hidden_size="32"), "wrong type"),
        ([], "not an EAGLE 3, DSpark or DFlash draft"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(config, words, tmp_path):
    with pytest.raises(InputError, match=words):
        SavedDraft.open(publish(tmp_path, config, random_weights(is_eagle=False)), [7])


def test_a_separate_mask_embedding_is_refused(tmp_path):
    SavedDraft.open(folder := publish(tmp_path, z_lab(), random_weights(is_eagle=False)), [7])
    torch.save(torch.zeros(WIDTH), tmp_path / "mask_embedding.pt")
    with pytest.raises(InputError, match=r"separate mask_embedding\.pt"):
        SavedDraft.open(folder, [7])


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3,
        YARN,
        YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_scaled_rope_follows_its_formulas(scaling):
    positions, shape = torch.arange(0, 500, 7), read(z_lab(head_dim=32, rope_scaling=scaling, rope_theta=1e3))
    frequencies, gain = reference.rope_frequencies(32, scaling | {"rope_theta": 1e3})
    expected = gain * torch.exp(1j * positions[:, None] * frequencies)
    torch.testing.assert_close(torch.complex(*Rope(shape)(positions, torch.float64)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "window", "norms"),
    [("qwen3", 5, {"norm_before_fc": True}), ("llama", 2, {"norm_before_residual": False, "norm_output": True})],
)
def test_a_published_eagle_has_the_dense_loss_and_gradients(
    family, window, norms, teacher, cached, short_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(attention, "_TILE_QUERIES", 4)
    blocks = {"model_type": family, "layer_types": [SLIDING], "sliding_window": window, "rope_scaling": YARN}
    more = {"lm_head": (100, WIDTH)} | ({"input_norm": (3 * WIDTH,)} if "norm_before_fc" in norms else {})
    tensors = random_weights(is_eagle=True, qk_norm=family == "qwen3", more=more) | {"d2t": torch.arange(100)}
    init = publish(tmp_path / "init", speculators("eagle3", blocks, draft_vocab_size=100, **norms), tensors)
    caches = [cached(teacher, data=short_rows, for_draft=True, **EXACT)]
    objective, batch, draft = built(caches, tmp_path, init=init)
    assert draft.config.items() >= ({"norm_before_residual": True, "sliding_window": window} | norms).items()
    scores = [each for _, by_row in reference_scores(draft, caches, teacher, 5) for each in by_row.items()]
    found, expected = objective(batch)[0], sum(0.8**step * kl for (_, step), (kl, *_) in scores)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    (found + expected).backward()
    for name, weight in objective.model.named_parameters():
        wanted = draft.weights[name].grad
        assert (weight.grad - wanted).norm() < 1e-4 * wanted.norm(), name


def test_a_z_lab_draft_in_shards_takes_the_teachers_rows_with_their_padding(job, padded, tmp_path):
    tensors, folder = random_weights(is_eagle=False), tmp_path / "init"
    job["init"] = publish(folder, z_lab(), {})
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    run("select", job["manifest"], out=(selected := tmp_path / "selected"), max_length=1000)
    assert cachepipe.open_cache(selected).ledger.assets().padding
    run("draft", dry_run=True, **job)
    run("eval", manifest=job["manifest"], student=job["init"])
    run("draft", **job | {"manifest": selected})
    torch.testing.assert_close(weights(job["out"]), tensors | tables_of(padded), rtol=0, atol=0)


def test_only_a_cache_without_the_padding_needs_its_own_teachers_weights(job, saved, padded, data, tmp_path):
    teacher, new, old = shutil.copytree(padded, tmp_path / "teacher"), tmp_path / "new", tmp_path / "old"
    run("cache", teacher=teacher, data=data, out=new, for_draft=True, max_rows=6)
    assets = cachepipe.open_cache(shutil.copytree(new, old)).ledger.assets()
    assert assets.padding.name.count("/") == 1, "an older `repair` deletes what it does not know from the folder"
    (old / ASSETS).write_bytes(dump_record(assets.model_copy(update={"padding": None})))
    tensors = random_weights(is_eagle=False)
    job |= {"manifest": old, "init": publish(tmp_path / "init", z_lab(), tensors)}
    run("draft", **job)
    torch.testing.assert_close(weights(job["out"]), tensors | tables_of(padded), rtol=0, atol=0)

    job["out"] = tmp_path / "again"
    shutil.copy(saved(seed=1, num_hidden_layers=4, vocab_size=PADDED) / "model.safetensors", teacher)
    assert "are not the cache's" in run("draft", code=2, **job).err
    shutil.rmtree(teacher)
    assert "The cache need not be made again" in run("draft", code=2, **job).err
    run("draft", **job | {"manifest": new})


def test_deepspecs_dflash_keeps_its_own_tables_and_gains_a_markov_head_that_adds_nothing(job, tmp_path):
    tensors = random_weights(is_eagle=False, more=dict.fromkeys(("embed_tokens", "lm_head"), (PADDED, WIDTH)))
    run("draft", init=publish(tmp_path / "init", deepspec(markov_rank=0), tensors), **job)
    found = weights(job["out"])
    assert found.pop("markov_head.markov_w1.weight").all() and not found.pop("markov_head.markov_w2.weight").any()
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_an_eagle_that_names_no_blocks_reads_vllms(job, cached, saved, tmp_path):
    config = speculators("eagle3", eagle_aux_hidden_state_layer_ids=None)
    job |= {"init": publish(tmp_path / "init", config, random_weights(is_eagle=True)), "dry_run": True}
    job["manifest"] = cached(saved(num_hidden_layers=8, vocab_size=PADDED), for_draft=True, hidden="1,2,4", max_rows=6)
    assert "--hidden 1,3,4, or set draft.layers" in run("draft", code=2, **job).err
    run("draft", set={"draft.layers": "1,2,4"}, **job)
