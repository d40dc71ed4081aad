"""Targets, losses, gradients and replies on images, against transformers' own processor and model."""

import json

import pytest
import torch

import cachepipe
from cachepipe.config.recipe import merge_recipe
from cachepipe.student.train import prepare
from cachepipe.training.data.sampler import ZippedCaches
from cachepipe.training.distributed import DistContext
from cachepipe.training.evaluation import make_collator
from cachepipe.training.parallel import parallelize
from tests.images.families import KINDS, SMALLER, Reference


def kl(teacher, student):
    return (teacher.exp() * (teacher - student)).sum(1)


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_holds_the_tokens_and_the_targets_of_plain_transformers(kind, layout, seeing, album, tmp_path):
    settings = {"cache.exact_dtype": "fp32", "teacher.layout": layout, "cache.unit_rows": 10}
    built = cachepipe.build_cache(
        teacher=seeing(kind), data=album.file, out=tmp_path / "c", exact=True, settings=settings
    )
    reference = Reference(seeing(kind), album.folder)
    for row, document in zip(album.rows, cachepipe.open_cache(built), strict=True):
        input_ids, logprobs = reference.logprobs(row)
        assert document.input_ids.tolist() == input_ids.tolist()
        torch.testing.assert_close(document.targets.dense(), logprobs.exp(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_teacher_is_at_its_own_cache_in_both_layouts(kind, seeing, exact):
    for layout in ("packed", "padded"):
        settings = {"student.layout": layout}
        result = cachepipe.evaluate(student=seeing(kind), manifest=exact(kind), split="all", settings=settings)
        assert result.forward_kl < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_swapping_two_images_raises_the_kl(kind, seeing, exact, own_album, tmp_path):
    first, other = own_album.folder / "0.png", own_album.folder / "6.png"  # of one size
    pictures = first.read_bytes(), other.read_bytes()
    other.write_bytes(pictures[0])
    first.write_bytes(pictures[1])
    swapped = cachepipe.build_cache(teacher=seeing(kind), data=own_album.file, out=tmp_path / "c", exact=True)
    before, after = cachepipe.open_cache(exact(kind)), cachepipe.open_cache(swapped)
    moved = [kl(before[n].targets.dense().log(), after[n].targets.dense().log()).mean() for n in (0, 2)]
    assert torch.equal(before[0].input_ids, after[0].input_ids)
    assert moved[0] > 1e-3 and moved[0] > 30 * moved[1]


def gradients(student, cache, tmp_path, **settings):
    """Return the objective, and the gradient of the summed loss over a whole cache, as the loop computes it."""
    flags = {"student.model": student, "train.manifests": [cache.location], "train.out": str(tmp_path / "run")}
    job = prepare(merge_recipe(None, flags, {"loss.ce_weight": 0, **settings}))
    dist = DistContext(torch.device("cpu"))
    objective = job.trainee.build_objective(dist.device, "checked")
    parallelize(objective, job.recipe.train, dist)
    examples = list(ZippedCaches.of(job.data.ledgers[0]).in_production_order(held_out=None))
    batches = make_collator(objective, 600, dist)(examples)
    for batch in batches:
        objective(batch)[0].backward()
    return batches, {name: each.grad for name, each in objective.model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {"student.train_image_tower": True}) for kind in KINDS),
        *((kind, {"student.layout": "padded"}) for kind in KINDS),
        *((kind, {"student.processor_kwargs": kwargs}) for kind, kwargs in SMALLER.items()),
    ],
)
def test_the_gradient_is_that_of_a_live_teacher(kind, settings, seeing, exact, album, tmp_path):
    batches, found = gradients(seeing(kind, 1), exact(kind), tmp_path, **settings)
    teacher = Reference(seeing(kind), album.folder)
    student = Reference(seeing(kind, 1), album.folder, **settings.get("student.processor_kwargs", {}))
    lengths = []
    for row in album.rows:
        input_ids, logprobs = student.logprobs(row)
        kl(teacher.logprobs(row)[1].detach(), logprobs).sum().backward()
        lengths.append(len(input_ids))
    assert sorted(len(ids) for batch in batches for ids in batch.input_ids) == sorted(lengths)
    assert (sum(lengths) < exact(kind).tokens) == ("student.processor_kwargs" in settings)
    assert any("vis" in name for name in found) == ("student.train_image_tower" in settings)
    expected = dict(student.model.named_parameters())
    largest = max(each.grad.abs().max() for each in expected.values() if each.grad is not None)
    for name, gradient in found.items():
        own = expected[name].grad if expected[name].grad is not None else torch.zeros_like(gradient)
        torch.testing.assert_close(gradient, own, atol=1e-5 * largest, rtol=1e-3, msg=name)


@pytest.mark.parametrize(("kind", "shares"), [("qwen3_vl", True), ("idefics3", True), ("gemma3", False)])
def test_only_the_same_image_is_a_shared_prefix(kind, shares, seeing, exact, tmp_path):
    batches, _ = gradients(seeing(kind, 1), exact(kind), tmp_path, **{"train.micro_batch_tokens": 600})
    longest = max(shared for batch in batches if batch.images for shared in [0, *batch.shared])
    first_image_ends = cachepipe.open_cache(exact(kind))[0].images[0].stop
    assert (longest >= first_image_ends) == shares


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_replies_are_those_of_generate_and_their_file_stands_alone(kind, seeing, album, tmp_path):
    out = tmp_path / "replies.jsonl"
    cachepipe.sample(teacher=seeing(kind), data=album.file, out=out, temperature=0, max_new_tokens=6)
    reference, lines = Reference(seeing(kind), album.folder), list(map(json.loads, out.read_text().splitlines()))
    for row, line in zip(album.rows, lines, strict=True):
        prompt = row["messages"][:-1]
        assert line["input_ids"] == reference.inputs(prompt, prompt=True)["input_ids"][0].tolist() + reference.greedy(
            prompt, 6
        )
    smaller = {"teacher.processor_kwargs": SMALLER[kind]} if kind in SMALLER else {}
    built = cachepipe.build_cache(teacher=seeing(kind), data=out, out=tmp_path / "c", settings=smaller)
    other = Reference(seeing(kind), album.folder, **SMALLER.get(kind, {}))
    assert built.documents == len(lines) and not built.unread
    for row, line, document in zip(album.rows, lines, cachepipe.open_cache(built), strict=True):
        prompt = other.inputs(row["messages"][:-1], prompt=True)["input_ids"][0].tolist()
        assert document.input_ids.tolist() == prompt + line["input_ids"][line["loss_mask"].index(1) :]


@pytest.mark.parametrize("kind", KINDS)
def test_a_teachers_context_comes_before_the_images(kind, seeing, album, tmp_path):
    settings = {"teacher.system_prompt": "Look closely.", "cache.exact_dtype": "fp32"}
    built = cachepipe.build_cache(
        teacher=seeing(kind), data=album.file, out=tmp_path / "c", exact=True, settings=settings
    )
    reference, cache = Reference(seeing(kind), album.folder), cachepipe.open_cache(built)
    messages = [{"role": "system", "content": "Look closely."}, *album.rows[1]["messages"]]
    inputs, view = reference.inputs(messages), cache[1].teacher_view
    assert view.input_ids.tolist() == inputs["input_ids"][0, : len(view.input_ids)].tolist()
    expected = reference.model(**inputs).logits[0, view.loss_mask.nonzero()[0] - 1].softmax(1)
    torch.testing.assert_close(cache[1].targets.dense(), expected, atol=2e-5, rtol=1e-3)
    smaller = {"student.processor_kwargs": SMALLER[kind]} if kind in SMALLER else {}
    both = {"student": seeing(kind, 1), "teacher": seeing(kind), "manifest": built, "split": "all", "settings": smaller}
    result = cachepipe.evaluate(**both)
    assert result.forward_kl == pytest.approx(result.from_cache.forward_kl, rel=1e-4)


def test_a_text_model_is_refused(album, exact, saved, tmp_path):
    with pytest.raises(cachepipe.InputError, match="has no image processor"):
        cachepipe.build_cache(teacher=saved("llama"), data=album.file, out=tmp_path / "c")
    with pytest.raises(cachepipe.InputError, match="reads only text"):
        cachepipe.train(student=saved("llama"), manifest=exact(), out=tmp_path / "run")
