"""Caches with images in each command."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image as Pillow
from safetensors.torch import load_file, save_file

import cachepipe
from cachepipe.config.models import ModelSettings
from cachepipe.config.teacher import TeacherSettings
from cachepipe.core.images import Image
from cachepipe.engines.vllm_engine import _image_arguments
from cachepipe.models.loading import ModelSource
from cachepipe.models.saving import BadExportError, check_folder
from cachepipe.training.run_folder.saved_models import read_probe
from tests import commands, tiny
from tests.images import families
from tests.images.conftest import Album
from tests.images.families import SMALLER, Reference

BRIEF = {"log.example_tokens": 2, "train.batch_tokens": 300}


def image_files(cache):
    return sorted(Path(cache.location).glob("images/*/*"))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def same_documents(one, other):
    pairs = list(zip(cachepipe.open_cache(one), cachepipe.open_cache(other), strict=True))
    for first, second in pairs:
        assert torch.equal(first.input_ids, second.input_ids) and first.images == second.images
        torch.testing.assert_close(first.targets.dense(), second.targets.dense(), atol=2e-3, rtol=0.02)
        assert [span.image.read() for span in first.images] == [span.image.read() for span in second.images]
    return len(pairs)


def test_each_distinct_image_is_stored_once_as_its_own_bytes(seeing, own_album, tmp_path):
    built = cachepipe.build_cache(teacher=seeing(), data=own_album.file, out=tmp_path / "c", unit_rows=1)
    named = {
        part["image"]
        for row in own_album.rows
        for each in row["messages"]
        for part in each["content"]
        if "image" in part and len(part) == 2
    }
    originals = sorted((own_album.folder / name).read_bytes() for name in named)
    assert sorted(path.read_bytes() for path in image_files(built)) == originals
    shutil.rmtree(own_album.folder)
    inspected = cachepipe.inspect(built)
    for counts in (built, inspected):
        assert (counts.images, counts.image_bytes) == (len(originals), sum(map(len, originals)))
    assert inspected.ok and cachepipe.evaluate(student=seeing(), manifest=built, split="all").forward_kl < 0.01


def test_a_cache_of_text_says_nothing_of_images(seeing, tmp_path):
    data = tiny.write_rows(tmp_path / "text.jsonl", tiny.rows(4))
    built = cachepipe.build_cache(teacher=seeing(), data=data, out=tmp_path / "c")
    for path in Path(built.location).rglob("*.json"):
        if "tokenizer" not in path.name:
            assert '"image' not in path.read_text() and '"processor"' not in path.read_text()


def test_reuse_scores_again_only_the_rows_whose_image_has_changed(seeing, own_album, tmp_path):
    flags = {"teacher": seeing(), "data": own_album.file, "tail": "bucket"}
    old = cachepipe.build_cache(**flags, out=tmp_path / "old")
    (own_album.folder / "0.png").write_bytes(families.picture(99, (48, 48)))  # rows 0 and 4 have it
    with pytest.raises(cachepipe.InputError, match="started differently"):
        cachepipe.build_cache(**flags, out=tmp_path / "old")
    new = cachepipe.build_cache(**flags, out=tmp_path / "new", reuse=old)
    assert new.reused_documents == new.documents - 2
    shutil.rmtree(old.location)
    assert same_documents(new, cachepipe.build_cache(**flags, out=tmp_path / "fresh")) == 10
    with pytest.raises(cachepipe.InputError, match="image processor had other settings"):
        cachepipe.build_cache(
            **flags, out=tmp_path / "x", reuse=new, settings={"teacher.processor_kwargs": SMALLER["idefics3"]}
        )


def test_a_flipped_bit_in_an_image_is_found_and_repaired(seeing, album, tmp_path):
    flags = {"teacher": seeing(), "data": album.file, "out": tmp_path / "c", "unit_rows": 1, "eval_fraction": 0}
    built = cachepipe.build_cache(**flags)
    spoiled = Path(built.location, cachepipe.inspect(built, show=0).document.images[0].file)
    whole = spoiled.read_bytes()
    flip(spoiled)
    (problem,) = commands.run("inspect", built.location, code=1)["problems"]
    assert f"{spoiled} fails its checksum" in problem
    with pytest.raises(cachepipe.DamagedCacheError, match=spoiled.name):
        cachepipe.train(student=seeing(seed=1), manifest=built, out=tmp_path / "run", settings=BRIEF)
    assert len(cachepipe.repair(built.location).retired) == 3  # the manifest, and the two units that have the image
    assert len(image_files(built)) == built.images - 1
    assert cachepipe.inspect(cachepipe.build_cache(**flags)).ok and spoiled.read_bytes() == whole
    spoiled.unlink()
    assert "is missing" in commands.run("inspect", built.location, quick=True, code=1)["problems"][0]


def test_teachers_of_two_resolutions_join_unless_an_image_differs(seeing, exact, own_album, tmp_path):
    settings = {"teacher.processor_kwargs": SMALLER["idefics3"], "cache.exact_dtype": "fp32"}
    like = cachepipe.build_cache(
        teacher=seeing(seed=2), like=exact(), out=tmp_path / "like", exact=True, hidden="final", settings=settings
    )
    reference = Reference(seeing(seed=2), own_album.folder, **SMALLER["idefics3"])
    input_ids, logprobs = reference.logprobs(own_album.rows[3])
    assert like.tokens < exact().tokens and torch.equal(cachepipe.open_cache(like)[3].input_ids, input_ids)
    torch.testing.assert_close(cachepipe.open_cache(like)[3].targets.dense(), logprobs.exp(), atol=2e-5, rtol=1e-3)
    flags = {"student": seeing(seed=1), "combine": "join", "settings": BRIEF}
    assert cachepipe.train(**flags, manifest=[exact(), like], out=tmp_path / "run").steps > 1
    (own_album.folder / "0.png").write_bytes(families.picture(99, (48, 48)))
    other = cachepipe.build_cache(
        teacher=seeing(), data=own_album.file, out=tmp_path / "c", unit_rows=5, eval_fraction=0
    )
    with pytest.raises(cachepipe.InputError, match="cannot be joined"):
        cachepipe.train(**flags, manifest=[exact(), other], out=tmp_path / "refused")


def test_hidden_states_are_matched_at_the_learned_tokens_of_another_resolution(seeing, album, tmp_path):
    flags = {"teacher": seeing(), "data": album.file, "eval_fraction": 0, "hidden": "final"}
    built = cachepipe.build_cache(**flags, out=tmp_path / "c")
    settings = BRIEF | {"loss.hidden": ["final:final"], "student.processor_kwargs": SMALLER["idefics3"]}
    cachepipe.train(student=seeing(seed=1), manifest=built, out=tmp_path / "run", settings=settings)
    assert all(0 < step["hidden_loss"] < 10 for step in commands.metrics(tmp_path / "run"))


def test_one_question_about_many_images_is_split_by_image_and_trains(seeing, tmp_path):
    rows = []
    for number in range(30):
        (tmp_path / f"{number}.png").write_bytes(families.picture(number, (16, 16)))
        rows += [families.chat([f"{number}.png", "What is it?"], reply) for reply in ("A box.", "Blocks.")]
    flags = {
        "teacher": seeing("qwen3_vl"),
        "data": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "eval_fraction": 0.3,
    }
    built = cachepipe.build_cache(**flags, out=tmp_path / "c")
    splits = [document.split for document in cachepipe.open_cache(built)]
    assert splits[::2] == splits[1::2] and 8 <= splits.count("eval") <= 30
    settings = BRIEF | {"answers.held_out": True, "answers.max_new_tokens": 2}
    cachepipe.train(student=seeing("qwen3_vl", 1), manifest=built, out=tmp_path / "run", settings=settings)
    learned = sum(step["loss_tokens"] for step in commands.metrics(tmp_path / "run"))
    assert learned == built.loss_tokens - built.eval_loss_tokens


def test_no_document_is_cut_inside_an_image(seeing, exact, album, tmp_path):
    whole = cachepipe.open_cache(exact())[3]
    limit = whole.images[1].start + 3
    rendered = cachepipe.build_cache(teacher=seeing(), data=album.file, out=tmp_path / "c", max_length=limit)
    selected = cachepipe.select(exact(), out=tmp_path / "s", max_length=limit)
    for cache in (rendered, selected):
        (cut,) = (each for each in cachepipe.open_cache(cache) if each.source == whole.source)
        assert torch.equal(cut.input_ids, whole.input_ids[: limit - 3]) and cut.images == whole.images[:1]
        assert cachepipe.inspect(cache).ok and cache.images == len(image_files(cache)) < exact().images
    assert cachepipe.evaluate(student=seeing(), manifest=selected, split="all").forward_kl < 1e-6


def test_select_drops_the_context_and_keeps_the_images(seeing, album, tmp_path):
    settings = {"teacher.system_prompt": "A secret."}
    built = cachepipe.build_cache(teacher=seeing(), data=album.file, out=tmp_path / "c", settings=settings)
    dropped = cachepipe.select(built, out=tmp_path / "s", drop_context=True)
    assert same_documents(built, dropped) == 10 and not cachepipe.open_cache(dropped)[0].teacher_view


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_vl", {"lora.rank": 2, "student.processor_kwargs": SMALLER["qwen3_vl"]}),
        ("gemma3", {"lora.rank": 2, "student.train_image_tower": True}),
        ("idefics3", {"student.processor_kwargs": SMALLER["idefics3"], "student.keep_layers": [0]}),
    ],
)
def test_an_export_answers_in_transformers_with_its_own_processor(kind, settings, seeing, exact, album, tmp_path):
    start = seeing(kind, 1)
    run = cachepipe.train(student=start, manifest=exact(kind), out=tmp_path / "run", lr=3e-3, settings=BRIEF | settings)
    exported = cachepipe.export(run, out=tmp_path / "model", dtype="fp32")
    stored = [load_file(Path(folder, "model.safetensors")) for folder in (exported.model, start)]
    assert {name for name in stored[0] if "vis" in name} == {name for name in stored[1] if "vis" in name}
    latest = cachepipe.export(run, out=tmp_path / "latest", dtype="fp32", checkpoint="latest")
    assert "AutoProcessor" in Path(exported.card).read_text()
    plain, before = (
        Reference(exported.model, album.folder),
        Reference(start, album.folder, **settings.get("student.processor_kwargs", {})),
    )
    teacher, total = Reference(seeing(kind), album.folder), []
    for row in album.rows:
        (input_ids, logprobs), target = plain.logprobs(row), teacher.logprobs(row)[1]
        assert torch.equal(input_ids, before.inputs(row["messages"])["input_ids"][0])
        total += (target.exp() * (target - logprobs)).sum(1).tolist()
    for model in (
        exported.model,
        latest.model,
        run.model,
        *([f"{run.model}/adapter"] if "lora.rank" in settings else []),
    ):
        measured = cachepipe.evaluate(student=model, manifest=exact(kind), split="all")
        assert measured.forward_kl == pytest.approx(sum(total) / len(total), rel=1e-3)
    towers = [{k: v for k, v in each.model.state_dict().items() if "vis" in k} for each in (plain, before)]
    is_frozen = all(torch.equal(weight, towers[1][name]) for name, weight in towers[0].items())
    assert is_frozen != ("student.train_image_tower" in settings)


@pytest.mark.parametrize("kind", families.KINDS)
def test_an_export_is_checked_on_text_and_must_have_its_tower(kind, seeing, tmp_path):
    """Placeholders without pixels are unlike any real input, so rounding would seem to change the model too much."""
    album = Album.made_in(tmp_path / "album", count=1)
    (row,) = album.rows
    built = cachepipe.build_cache(teacher=seeing(kind), data=album.file, out=tmp_path / "c", eval_fraction=0)
    run = cachepipe.train(student=seeing(kind), manifest=built, out=tmp_path / "run", steps=1, settings=BRIEF)
    plain, probe = Reference(run.model, album.folder), read_probe(tmp_path / "run")
    text = plain.processor.decode(probe)
    assert plain.processor.image_token not in text and row["messages"][1]["content"] in text

    expected = plain.model(probe[None]).logits[0].detach()
    assert check_folder(Path(run.model), probe, expected, 1e-3, ModelSettings()) < 1e-6
    weights = load_file(path := Path(run.model, "model.safetensors"))
    del weights[next(name for name in weights if "vis" in name)]
    save_file(weights, path)
    with pytest.raises(BadExportError, match="has no weights"):
        check_folder(Path(run.model), probe, expected, 1e-3, ModelSettings())


@pytest.mark.parametrize("kind", families.KINDS)
def test_a_run_on_text_alone_exports_a_model_that_still_sees(kind, seeing, album, tmp_path):
    text = tiny.write_rows(tmp_path / "text.jsonl", tiny.rows(4))
    built = cachepipe.build_cache(teacher=seeing(kind), data=text, out=tmp_path / "c")
    run = cachepipe.train(student=seeing(kind), manifest=built, out=tmp_path / "run", lr=0, steps=1, settings=BRIEF)
    flags = {"layers": 1, "settings": {"prune.portable": False}}
    pruned = cachepipe.prune(student=seeing(kind), manifest=built, out=tmp_path / "pruned", **flags)
    exported = cachepipe.export(run, out=tmp_path / "model", dtype="fp32")
    found, expected, smaller = (
        Reference(each, album.folder).logprobs(album.rows[0])[1]
        for each in (exported.model, seeing(kind), pruned.model)
    )
    torch.testing.assert_close(found, expected)
    assert smaller.shape == expected.shape


def test_patterns_choose_among_the_towers_parameters(seeing, exact, tmp_path):
    flags = {"student": seeing(seed=1), "manifest": exact(), "out": tmp_path / "run", "steps": 1}
    for settings in (
        {"student.trainable": ["mlp", "connector"]},
        {"student.trainable": ["lm_head"], "student.train_image_tower": True},
        {"student.random_init": True},
    ):
        with pytest.raises(cachepipe.InputError, match="train_image_tower"):
            cachepipe.train(**flags, settings=BRIEF | settings)
    cachepipe.train(**flags, settings=BRIEF | {"student.trainable": ["connector"], "student.train_image_tower": True})
    before, after = load_file(f"{seeing(seed=1)}/model.safetensors"), commands.weights(tmp_path / "run")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == ["model.connector.modality_projection.proj.weight"]


def test_a_size_replaces_the_older_limits_in_a_config(seeing, album, tmp_path):
    path = shutil.copytree(seeing("qwen3_vl"), tmp_path / "model") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"min_pixels": 1024, "max_pixels": 4096}))
    settings = {"teacher.processor_kwargs": SMALLER["qwen3_vl"]}
    built = cachepipe.build_cache(teacher=path.parent, data=album.file, out=tmp_path / "c", settings=settings)
    expected = Reference(seeing("qwen3_vl"), album.folder, **SMALLER["qwen3_vl"]).inputs(album.rows[0]["messages"])
    assert cachepipe.open_cache(built)[0].input_ids.tolist() == expected["input_ids"][0].tolist()


def test_a_tower_that_transformers_can_leave_out_is_kept(album, tmp_path):
    model = families.save("qwen3_5", tmp_path / "model")
    built = cachepipe.build_cache(teacher=model, data=album.file, out=tmp_path / "c", exact=True, eval_fraction=0)
    expected = Reference(model, album.folder).logprobs(album.rows[3])[1].exp()
    torch.testing.assert_close(cachepipe.open_cache(built)[3].targets.dense(), expected, atol=1e-3, rtol=0.05)
    run = cachepipe.train(student=model, manifest=built, out=tmp_path / "run", lr=0, steps=1, settings=BRIEF)
    exported = cachepipe.export(run, out=tmp_path / "export", dtype="fp32")
    torch.testing.assert_close(Reference(exported.model, album.folder).logprobs(album.rows[3])[1].exp(), expected)


def test_a_model_that_fails_the_check_with_images_runs_padded(seeing, album, exact, tmp_path, monkeypatch, caplog):
    def text_positions(self, input_ids, spans, own=cachepipe.models.image_backbone.ImageBackbone._token_inputs):
        return {name: value for name, value in own(self, input_ids, spans).items() if name != "position_ids"}

    expected = exact("qwen3_vl")
    monkeypatch.setattr(cachepipe.models.image_backbone.ImageBackbone, "_token_inputs", text_positions)
    ran = commands.run("eval", student=seeing("qwen3_vl"), manifest=expected.location, split="all")
    assert "cannot keep packed images apart" in ran.err and ran["forward_kl"] < 1e-6


def test_pages_and_the_terminal_show_the_images(seeing, album, tmp_path):
    built = cachepipe.build_cache(teacher=seeing(), data=album.file, out=tmp_path / "c", eval_fraction=0.5)
    shown = commands.run("inspect", built.location, show=1, html=tmp_path / "cache.html", json=False).out
    assert "<image><image><|im_end|>" in shown and "80 x 32 pixels" in shown and f"{built.images}, in " in shown
    run = cachepipe.train(student=seeing(seed=1), manifest=built, out=tmp_path / "run", settings=BRIEF)
    flags = {"student": run.model, "manifest": built, "generate": True, "max_new_tokens": 2}
    cachepipe.evaluate(**flags, html=tmp_path / "eval.html")
    for page in (tmp_path / "cache.html", tmp_path / "eval.html", tmp_path / "run" / "report.html"):
        assert page.read_text().count('<img src="data:image/jpeg;base64,') >= 3 and "img-src data:" in page.read_text()


def test_commands_that_take_only_text_refuse_images(seeing, exact, album, tmp_path):
    cache, model, out = exact(), seeing(), tmp_path / "out"
    calls = [
        lambda: cachepipe.prune(student=model, manifest=cache, layers=1, out=out),
        lambda: cachepipe.retokenize(cache, tokenizer=seeing("gemma3"), out=out),
        lambda: cachepipe.train_draft(manifest=cache, out=out),
        lambda: cachepipe.bench(model=model, manifest=cache),
        lambda: cachepipe.bench(model=model, data=album.file),
        lambda: cachepipe.rounds(teacher=model, student=model, data=album.file, out=out),
        lambda: cachepipe.build_cache(teacher=seeing("qwen3_vl"), data=album.file, out=out, for_draft=True, hidden="0"),
        lambda: cachepipe.build_cache(teacher=model, data=album.file, out=out, learn="everything"),
        lambda: cachepipe.build_cache(teacher=model, data=album.file, out=out, examples=album.file),
        lambda: cachepipe.train(student=model, manifest=cache, out=out, quantize="nvfp4"),
        lambda: cachepipe.CacheTrainer(
            families.model("idefics3"),
            transformers.TrainingArguments(str(out)),
            train_dataset=cachepipe.open_cache(cache),
        ),
    ]
    for call in calls:
        with pytest.raises(cachepipe.InputError, match=r"has (an image|images)"):
            call()


def test_a_text_with_an_image_token_is_dropped(seeing, own_album, tmp_path):
    rows = [
        *own_album.rows[:2],
        families.chat("What is <image>?", "A tag."),
        families.chat(["0.png", "And <image>?"], "No."),
    ]
    built = cachepipe.build_cache(teacher=seeing(), data=tiny.write_rows(own_album.file, rows), out=tmp_path / "c")
    assert built.documents == 2 and built.dropped == {"image_token_in_text": 2}


@pytest.mark.parametrize(
    ("kind", "kwargs", "cause"),
    [
        ("idefics3", {"sise": 1}, r"processor_kwargs\.sise is not a setting.*size"),
        ("gemma3", {"do_pan_and_scan": True}, "has no effect"),
        ("qwen3_vl", {"size": {"longest_edge": 512}}, r"cannot use teacher\.processor_kwargs.*shortest_edge"),
    ],
)
def test_a_processor_setting_that_cannot_work_is_refused(kind, kwargs, cause, seeing, album, tmp_path):
    settings = {"teacher.processor_kwargs": kwargs}
    with pytest.raises(cachepipe.InputError, match=cause):
        cachepipe.build_cache(teacher=seeing(kind), data=album.file, out=tmp_path / "c", settings=settings)


def test_vllm_leaves_normalising_to_the_processor_and_takes_no_unrecorded_settings(seeing):
    source = ModelSource(seeing(), "teacher", TeacherSettings())
    assert _image_arguments(source, TeacherSettings(), "teacher")["mm_device_do_normalize"] is False
    with pytest.raises(cachepipe.InputError, match=r"Use teacher\.processor_kwargs"):
        _image_arguments(source, TeacherSettings(vllm={"mm_processor_kwargs": {"resample": 0}}), "teacher")


def test_distill_refuses_a_resolution_that_the_student_cannot_hold_before_the_teacher_runs(seeing, album, tmp_path):
    flags = {"teacher": seeing(), "student": seeing(seed=1), "data": album.file, "out": tmp_path / "job"}
    with pytest.raises(cachepipe.InputError, match="Lower the resolution"):
        cachepipe.distill(**flags, dry_run=True, settings={"student.processor_kwargs": {"image_seq_len": 400}})


@pytest.mark.parametrize("mode", ["RGBA", "I;16"])
def test_the_cards_example_shows_the_model_what_training_did(mode, seeing, exact, tmp_path):
    run = cachepipe.train(student=seeing(seed=1), manifest=exact(), out=tmp_path / "run", steps=1, settings=BRIEF)
    card = Path(cachepipe.export(run, out=tmp_path / "model").model, "README.md").read_text()
    Pillow.frombytes(mode, (8, 8), random.Random(0).randbytes(256)).save(path := tmp_path / "image.png")
    example, names = card.partition("```python")[2].partition("```")[0], {}
    exec(example.replace("path/to", str(tmp_path)).replace("tokens=256", "tokens=2"), names)
    assert names["image"].tobytes() == Image.of(path.read_bytes()).decode().tobytes()
    assert "pipeline_tag: image-text-to-text" in card.replace('"', "")


@pytest.mark.slow
def test_a_served_cache_gives_its_images(seeing, exact):
    with cachepipe.serve(exact(), port=0) as server:
        assert cachepipe.evaluate(student=seeing(), manifest=server.url, split="all").forward_kl < 1e-6


@pytest.mark.slow
def test_distill_with_an_on_policy_round(seeing, tmp_path):
    album = Album.made_in(tmp_path / "album", 20)
    flags = {
        "teacher": seeing(),
        "student": seeing(seed=1),
        "data": album.file,
        "out": tmp_path / "job",
        "on_policy": 1,
    }
    settings = {"student.processor_kwargs": SMALLER["idefics3"], "sample.max_new_tokens": 4, "train.epochs": 1}
    result = cachepipe.distill(**flags, eval_fraction=0.3, settings=settings | {"log.example_tokens": 2})
    assert result.answers.prompts > 2 and "data:image/jpeg" in Path(result.report).read_text()
    assert json.loads(Path(result.model, "preprocessor_config.json").read_text())["do_image_splitting"] is False
    assert cachepipe.distill(**flags, eval_fraction=0.3, settings=settings | {"log.example_tokens": 2}) == result


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parallel"), [("qwen3_vl", "fsdp"), ("gemma3", "ddp")])
def test_two_ranks_mix_text_and_images_as_one_does(kind, parallel, seeing, exact, tmp_path):
    text = tiny.write_rows(tmp_path / "text.jsonl", tiny.rows(12))
    of_text = cachepipe.build_cache(
        teacher=seeing(kind), data=text, out=tmp_path / "text", exact=True, eval_fraction=0.3
    )
    flags = {"student": seeing(kind, 1), "manifest": [exact(kind).location, of_text.location], "combine": "mix"}
    flags |= {"batch_tokens": 130, "steps": 6, "lr": 1e-3}  # so that a rank often has no image
    settings = {"student.train_image_tower": True, "optimizer.eps": 1e-3}
    commands.run("train", **flags, out=tmp_path / "one", set=settings)
    settings |= {"train.parallel": parallel}
    commands.finish(commands.start("train", **flags, out=tmp_path / "two", set=settings, launcher=commands.torchrun(2)))
    one, two = (commands.weights(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-5, rtol=1e-3)
