"""GGUF without llama.cpp. tests/engines runs the files in it."""

import json

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from cachepipe.errors import InputError
from cachepipe.exports import gguf_file
from cachepipe.exports.gguf_vocabulary import tokenizer_kind
from cachepipe.models.quantization.rounding import Codes
from tests import tiny
from tests.commands import run


@pytest.mark.parametrize("seed", range(12))
def test_packed_codes_decode_to_the_trained_weights(seed):
    torch.manual_seed(seed)
    kind, limit = [(gguf.GGMLQuantizationType.Q4_0, 8), (gguf.GGMLQuantizationType.Q8_0, 128)][seed % 2]
    rows, groups, size = 1 + seed, 1 + seed % 3, 32 * (1 + seed % 4)
    values = torch.randint(-limit, limit, (rows, groups * size), dtype=torch.int8)
    scales = torch.rand(rows, groups).half().float()
    expected = (values.view(rows, groups, size) * scales[..., None]).flatten(1)
    assert np.array_equal(gguf.dequantize(gguf_file.pack_codes(Codes(values, scales), kind), kind), expected.numpy())


@pytest.mark.parametrize(("kind", "head_dim"), [("llama", 8), ("qwen2", 8), ("qwen3", 128)])  # the ones it assumes
def test_transformers_own_reader_gets_the_same_model(kind, head_dim, saved, cached, tmp_path):
    final = run("train", manifest=cached(), student=saved(kind, head_dim=head_dim), steps=1, out=tmp_path / "run")[
        "model"
    ]
    assert run("export", tmp_path / "run", format="gguf", out=tmp_path / "out")["model"].endswith("out/model.gguf")
    ids, model = (
        torch.arange(20, 40)[None],
        AutoModelForCausalLM.from_pretrained(tmp_path / "out", gguf_file="model.gguf"),
    )
    torch.testing.assert_close(model(ids).logits, AutoModelForCausalLM.from_pretrained(final)(ids).logits)


@pytest.mark.slow
def test_an_int4_student_is_not_quantised_again(saved, cached, tmp_path):
    final = run("train", manifest=cached(), student=saved(), steps=1, quantize="int4", out=tmp_path / "run")["model"]
    exported = run("export", tmp_path / "run", out=tmp_path / "int4.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(exported["model"]).tensors}
    weight, tensor = (
        AutoModelForCausalLM.from_pretrained(final).model.layers[0].mlp.down_proj.weight,
        stored["blk.0.ffn_down.weight"],
    )
    expected = weight.qdata * weight.scale.half().float().repeat_interleave(32, 1)
    assert tensor.tensor_type.name == "Q4_0" and np.array_equal(
        gguf.dequantize(tensor.data, tensor.tensor_type), expected
    )
    assert stored["token_embd.weight"].tensor_type.name == "F16" and exported["kl"] < 1e-4
    assert "already done" in run("export", tmp_path / "run", out=tmp_path / "int4.gguf").err


def test_a_file_with_wrong_tensors_is_not_published(saved, cached, tmp_path, monkeypatch):
    run("train", manifest=cached(), student=saved(), steps=1, out=tmp_path / "run")
    encode = gguf_file._encode
    monkeypatch.setattr(gguf_file, "_encode", lambda weight, kind: encode(weight.flip(0), kind))
    assert "failed its check" in run("export", tmp_path / "run", out=tmp_path / "out/a.gguf", dtype="Q4_0", code=1).err
    assert not list((tmp_path / "out").iterdir())


def test_what_llama_cpp_would_compute_differently_is_refused():
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    for kind, changes in (("llama", {"hidden_act": "gelu"}), ("llama", dynamic), ("qwen2", window)):
        with pytest.raises(InputError, match="converter"):
            gguf_file.require_architecture(tiny.model(kind, **changes))
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    with pytest.raises(InputError, match="tokenizer"):
        tokenizer_kind(tokenizer)


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "message"),
    [
        ("gemma2", {"query_pre_attn_scalar": 8}, {"student.keep_layers": "0,2,3"}, "last of every 2 blocks"),
        ("smollm3", tiny.GATED, {"student.keep_layers": "0,3"}, "no rotary embedding"),
        (
            "gemma2",
            {"num_hidden_layers": 46, "head_dim": 16, "query_pre_attn_scalar": 8},
            {"student.keep_layers": "0,1"},
            "root of 16",
        ),
        (
            "gemma2",
            {"num_hidden_layers": 2, "head_dim": 16, "query_pre_attn_scalar": 16},
            {"student.grow_to": 46},
            "root of 8",
        ),
    ],
)
def test_blocks_that_llama_cpp_would_run_wrongly_are_refused_and_not_sent_to_its_converter(
    kind, changes, flags, message, saved, cached, tmp_path
):
    job = {"manifest": cached(), "student": saved(kind, **{"num_hidden_layers": 4} | changes), "out": tmp_path / "run"}
    refused = run("train", code=2, set={"export.format": "gguf"} | flags, **job).err
    assert message in refused and "converter" not in refused and not job["out"].exists()
    if "student.keep_layers" in flags:
        run("train", steps=1, set=flags, **job)
        assert run("export", job["out"], out=tmp_path / "model.gguf", code=2).err.endswith(refused[-200:])
        assert message in run("export", job["out"], out=tmp_path / "model").err


def test_it_is_the_kept_blocks_that_must_suit_gguf(saved, cached, tmp_path):
    student = saved("qwen2", num_hidden_layers=3, use_sliding_window=True, sliding_window=4, max_window_layers=2)
    job = {"manifest": cached(), "student": student, "out": tmp_path / "run", "set": {"export.format": "gguf"}}
    assert "sliding windows" in run("train", code=2, keep_layers="0,2", **job).err
    job["set"] |= {"student.grow_to": 2}
    run("train", keep_layers="1", steps=1, **job)
    assert run("export", job["out"], out=tmp_path / "model.gguf")["kl"] < 1e-6


def test_a_qwen2_with_heads_of_its_own_width_is_written_as_a_llama(saved, cached, tmp_path):
    run("train", manifest=cached(), student=saved("qwen2", head_dim=16), steps=1, out=tmp_path / "run")
    file = gguf.GGUFReader(run("export", tmp_path / "run", out=tmp_path / "model.gguf")["model"])
    assert file.fields["general.architecture"].contents() == "llama"


def with_ignore_merges(merges):
    """A tokenizer that splits text as GPT-2 does, and has the token "ab"."""
    spec = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
    spec["model"] |= {"ignore_merges": True, "merges": merges, "vocab": spec["model"]["vocab"] | {"ab": tiny.VOCAB}}
    core = Tokenizer.from_str(json.dumps(spec))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=tiny.TEMPLATE)


def test_ignore_merges_is_accepted_where_it_changes_nothing():
    assert tokenizer_kind(with_ignore_merges([["a", "b"]])) == "gpt-2"


@pytest.mark.parametrize("owner", ["student", "teacher"])
def test_ignore_merges_that_llama_cpp_would_not_apply_is_refused_before_step_1(owner, data, tmp_path):
    for role in ("student", "teacher"):
        tiny.model(vocab_size=tiny.VOCAB + 1).save_pretrained(tmp_path / role)
    for role in {owner, "teacher"}:
        with_ignore_merges([]).save_pretrained(tmp_path / role)
    run("cache", teacher=tmp_path / "teacher", data=data, out=tmp_path / "cache", tokens_only=True)
    job = {"student": tmp_path / "student", "out": tmp_path / "run", "set": {"export.format": "gguf"}, "code": 2}
    assert "words such as 'ab'" in run("train", manifest=tmp_path / "cache", **job).err
    assert "words such as 'ab'" in run("rounds", teacher=tmp_path / "teacher", data=data, **job).err
    assert not job["out"].exists()
