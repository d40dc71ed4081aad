"""Images on a GPU, where they meet bf16, fused blocks and the variable-length kernel."""

import pytest

import cachepipe
from tests.commands import metrics, run
from tests.cuda.gpu import NEEDS_GPU, relative_error
from tests.images import families
from tests.images.conftest import Album

pytestmark = NEEDS_GPU


@pytest.fixture
def no_waits():
    """Lifts this folder's rule. In transformers, a model waits for the device while it places an image's features."""


@pytest.mark.parametrize("kind", families.KINDS)
def test_both_stages_and_sampling_match_plain_transformers(kind, tmp_path):
    model, album = families.save(kind, tmp_path / "model"), Album.made_in(tmp_path / "album", 5)
    flags = {"data": album.file, "eval_fraction": 0}
    run("cache", teacher=model, out=tmp_path / "c", exact=True, workers=1, set={"teacher.batch_tokens": 200}, **flags)
    reference = families.Reference(model, album.folder)
    for row, document in zip(album.rows, cachepipe.open_cache(tmp_path / "c"), strict=True):
        assert relative_error(document.targets.dense(), reference.logprobs(row)[1].exp()) < 0.05
    settings = {"student.train_image_tower": kind == "idefics3", "train.gradient_checkpointing": True}
    job = {"manifest": tmp_path / "c", "epochs": 2, "lr": 1e-6, "workers": 1, "set": settings}
    ran = run("train", student=model, out=tmp_path / "run", **job)
    assert "padded" not in ran.err and all(step["loss"] < 2e-3 for step in metrics(tmp_path / "run"))
    assert run("sample", student=model, max_new_tokens=2, out=tmp_path / "own.jsonl", **flags)["documents"] == 5
