"""Images in the real vLLM: as the teacher, and with an export. Other families need torchvision there."""

import base64
import json

import pytest
import torch

import cachepipe
from tests.commands import finish
from tests.engines.engines import ON_A_CPU, in_vllm, start_with_vllm
from tests.images import families
from tests.images.conftest import Album

pytestmark = pytest.mark.engines
NO_PROFILE = {"skip_mm_profiling": True}
IN_VLLM = {"teacher.vllm": ON_A_CPU | NO_PROFILE | {"block_size": 32}}


@pytest.fixture
def album(tmp_path):
    return Album.made_in(tmp_path / "album", 5)


def test_a_cache_holds_the_targets_of_plain_transformers(album, tmp_path):
    teacher = families.save("idefics3", tmp_path / "teacher")
    flags = {"exact": True, "set": IN_VLLM | {"cache.exact_dtype": "fp32"}}
    finish(start_with_vllm("cache", teacher=teacher, data=album.file, out=tmp_path / "c", **flags))
    reference = families.Reference(teacher, album.folder)
    for row, document in zip(album.rows, cachepipe.open_cache(tmp_path / "c"), strict=True):
        input_ids, logprobs = reference.logprobs(row)
        assert torch.equal(document.input_ids, input_ids)
        torch.testing.assert_close(document.targets.dense(), logprobs.exp(), atol=1e-4, rtol=0.01)


def test_sampled_replies_train_a_student_whose_export_answers(album, tmp_path):
    teacher, smaller, replies = families.save("idefics3", tmp_path / "t"), families.SMALLER["idefics3"], tmp_path / "r"
    settings = IN_VLLM | {"teacher.processor_kwargs": smaller, "sample.temperature": 0, "sample.max_new_tokens": 4}
    finish(start_with_vllm("sample", teacher=teacher, data=album.file, out=replies.with_suffix(".jsonl"), set=settings))
    reference = families.Reference(teacher, album.folder, **smaller)
    for row, line in zip(album.rows, replies.with_suffix(".jsonl").read_text().splitlines(), strict=True):
        assert json.loads(line)["input_ids"][-4:] == reference.greedy(row["messages"][:-1], 4)

    built = cachepipe.build_cache(teacher=teacher, data=replies.with_suffix(".jsonl"), out=tmp_path / "c")
    student, settings = families.save("idefics3", tmp_path / "s", seed=1), {"student.processor_kwargs": smaller}
    run = cachepipe.train(student=student, manifest=built, out=tmp_path / "run", settings=settings)
    exported = cachepipe.export(run, out=tmp_path / "model", dtype="fp32").model
    url = "data:image/png;base64," + base64.b64encode((album.folder / "0.png").read_bytes()).decode()
    asked = album.rows[0]["messages"][0]
    chat = [asked | {"content": [{"type": "image_url", "image_url": {"url": url}}, asked["content"][1]]}]
    ((ids, _),) = in_vllm(exported, chats=[chat], max_tokens=4, options=NO_PROFILE)["replies"]
    assert ids == families.Reference(exported, album.folder).greedy([asked], 4)


def test_attention_in_both_directions_is_refused_on_a_cpu_where_vllm_ignores_it(album, tmp_path):
    settings = {"teacher.vllm": IN_VLLM["teacher.vllm"] | {"hf_overrides": {"is_mm_prefix_lm": True}}}
    flags = {"teacher": families.save("idefics3", tmp_path / "teacher"), "data": album.file, "out": tmp_path / "c"}
    assert "in both directions" in finish(start_with_vllm("cache", set=settings, **flags), code=2).err
