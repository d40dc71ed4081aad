"""Rows with images, in the forms that people have them."""

import base64
import io
import json
import os
import struct
import subprocess
import sys
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image as Pillow

import cachepipe
from cachepipe.config.data import DataSettings
from cachepipe.core.images import MAX_IMAGE_BYTES, Image
from cachepipe.data.reading.corpus import open_corpus
from cachepipe.data.rows import Skipped
from tests import tiny
from tests.http_server import serving
from tests.images.families import chat, picture

ONE, TWO = picture(1), picture(2, format="JPEG")
BASE64 = base64.b64encode(ONE).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
REPLY = {"role": "assistant", "content": "Blocks."}
QUESTION = {"type": "text", "text": "What?"}


def asked(*parts, **beside):
    return {"messages": [{"role": "user", "content": list(parts)}, REPLY], **beside}


def marked(text, **beside):
    return {"messages": [{"role": "user", "content": text}, REPLY], **beside}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/pics").mkdir(parents=True)
    for name, data in (("one.png", ONE), ("two.jpg", TWO), ("pics/ä b.png", ONE)):
        (tmp_path / "data" / name).write_bytes(data)
    return tmp_path / "data"


def corpus_of(folder, rows, **settings):
    return open_corpus(DataSettings(sources=tiny.write_rows(folder / "rows.jsonl", rows), **settings))


def contents(corpus):
    """Each row's messages, as lists of texts and images' bytes."""
    return [
        [[part if isinstance(part, str) else part.read() for part in each.parts()] for each in row.content.messages]
        for row in corpus.read(0, 9)
    ]


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


FORMS = {
    "transformers": asked({"type": "image", "image": "one.png"}, QUESTION),
    "path": asked({"type": "image", "path": "./one.png"}, QUESTION),
    "url": asked({"type": "image", "url": "pics/ä b.png"}, QUESTION),
    "macos": asked({"type": "image", "image": "pics/a\u0308 b.png"}, QUESTION),
    "windows": asked({"type": "image", "image": "pics\\ä b.png"}, QUESTION),
    "openai": asked({"type": "image_url", "image_url": {"url": DATA_URL}}, QUESTION),
    "responses": asked({"type": "input_image", "image_url": DATA_URL}, {"type": "input_text", "text": "What?"}),
    "anthropic": asked({"type": "image", "source": {"type": "base64", "data": BASE64}}, QUESTION),
    "gemini": asked({"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}),
    "bedrock": asked({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What?"}),
    "ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, REPLY]},
    "trl": asked({"type": "image", "text": None}, QUESTION, images=["one.png"]),
    "swift": marked("<image>What?", images=["one.png"]),
    "unmarked": marked("What?", image={"bytes": None, "path": "one.png"}),
    "list as text": marked("<image>What?", images='["one.png"]'),
    "llava": {
        "image": "one.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Blocks."}],
    },
    "prompt": {"Image": "one.png", "prompt": "What?", "completion": "Blocks."},
    "wrapped base64": marked("What?", image=base64.encodebytes(ONE).decode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_chat(name, folder):
    corpus = corpus_of(folder, [FORMS[name]])
    assert contents(corpus) == [[[ONE, "What?"], ["Blocks."]]] and corpus.has_images
    assert not corpus.read(0, 1)[0].unread


def test_markers_take_the_listed_images_in_order(folder):
    row = chat("A <image> B", "No.", "C\n<image>", "Yes.") | {"images": ["two.jpg", f"file://{folder}/one.png"]}
    assert contents(corpus_of(folder, [row])) == [[["A ", TWO, " B"], ["No."], ["C", ONE], ["Yes."]]]


def test_empty_image_fields_leave_a_row_as_text(folder):
    corpus = corpus_of(folder, [marked("What?", images=value) for value in (None, [], "", {"bytes": None})])
    assert contents(corpus) == [[["What?"], ["Blocks."]]] * 4 and not corpus.has_images


def test_another_field_can_be_named(folder):
    rows = [marked("What?", photo="one.png")]
    assert contents(corpus_of(folder, rows, image_field="photo")) == [[[ONE, "What?"], ["Blocks."]]]
    with pytest.raises(cachepipe.InputError, match="foto"):
        corpus_of(folder, rows, image_field="foto")


@pytest.mark.parametrize("value", ["one.png", ["one.png"], DATA_URL, {"bytes": None, "path": "a.jpg"}], ids=range(4))
def test_an_image_that_no_model_would_see_stops_a_new_job(value, folder):
    rows = [marked("What?"), marked("What?", file_name=value)]
    with pytest.raises(cachepipe.InputError, match=r"jsonl has images in `file_name`.*data\.image_field"):
        corpus_of(folder, rows, skip_bad_rows=True)
    assert not corpus_of(folder, rows, ignore_fields=["file_name"]).has_images
    assert not open_corpus(DataSettings(sources=str(folder / "rows.jsonl")), pinned=["begun"]).has_images


def test_the_name_of_an_absent_file_is_only_an_unread_field(folder):
    rows = [marked("What?", scan=name) for name in ("gone.png", "http://127.0.0.1/one.png")]
    assert [row.unread for row in corpus_of(folder, rows).read(0, 2)] == [("scan",)] * 2


def test_an_image_alone_is_a_prompt(folder):
    assert contents(corpus_of(folder, [{"image": "one.png", "label": "blocks"}])) == [[[ONE]]]
    for source in (folder / "pics", folder / "*.png", folder / "one.png"):
        with pytest.raises(cachepipe.InputError, match="To use pictures, list them"):
            open_corpus(DataSettings(sources=str(source)))


def test_a_csv_cell_names_an_image(folder):
    (folder / "rows.csv").write_text("image,prompt,completion\none.png,What?,Blocks.\n,Why?,So.\n")
    found = contents(open_corpus(DataSettings(sources=str(folder / "rows.csv"))))
    assert found == [[[ONE, "What?"], ["Blocks."]], [["Why?"], ["So."]]]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "dataset"])
def test_the_image_columns_of_datasets_keep_their_bytes(kind, seeing, tmp_path):
    rows = [marked("<image> or <image>?", images=[{"bytes": data, "path": "gone.png"} for data in (ONE, TWO)])]
    data = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    if kind == "parquet":
        data.to_parquet(data := tmp_path / "rows.parquet")
    elif kind == "arrow":
        data.save_to_disk(data := tmp_path / "saved")
    built = cachepipe.build_cache(teacher=seeing(), data=data, out=tmp_path / "c", tokens_only=True)
    assert [span.image.read() for span in cachepipe.open_cache(built)[0].images] == [ONE, TWO]


def test_a_transform_may_give_decoded_pictures(seeing, tmp_path):
    data = datasets.Dataset.from_list([marked("What?")])
    data.set_transform(lambda batch: {**batch, "image": [Pillow.new("CMYK", (8, 8))] * len(batch["messages"])})
    built = cachepipe.build_cache(teacher=seeing(), data=data, out=tmp_path / "c", tokens_only=True)
    assert cachepipe.open_cache(built)[0].images[0].image.decode().getpixel((0, 0)) == (255, 255, 255)


def claiming(width, height):
    """A PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "does not exist"),
        (b"", "is not an image"),
        (b"<svg/>", "is not an image"),
        (ONE[:-40], "is damaged"),
        (TWO[:-200], "is damaged"),
        (claiming(9000, 8000), "limit of 64 megapixels"),
        (claiming(90000, 80000), "limit of 64 megapixels"),
        (MAX_IMAGE_BYTES + 1, "limit of 32 MiB"),
    ],
    ids=range(8),
)
def test_a_missing_broken_or_huge_image_is_a_bad_row(data, cause, folder):
    if data is not None:
        (folder / "bad.png").write_bytes(data if isinstance(data, bytes) else ONE.ljust(data))
    rows = [marked("What?", image=name) for name in ("one.png", "bad.png")]
    with pytest.raises(cachepipe.InputError, match=f"rows.jsonl:2: the image 'bad.png' in `image` .*{cause}"):
        corpus_of(folder, rows)
    assert corpus_of(folder, rows, skip_bad_rows=True).read(1, 2)[0].content == Skipped("bad_row")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (marked("<image><image>", images=["one.png"]), "mark 2 image"),
        (marked("<image>", images=["one.png", "two.jpg"]), "it lists 2"),
        (asked({"type": "image"}, QUESTION), "it lists 0"),
        (chat("Draw.", ["one.png"]), "Only a user or a tool"),
        ({"image": "one.png", "Frage": "Was?"}, "no field to read.*add an empty `prompt`"),
        ({"text": "A caption.", "image": "one.png"}, "needs a chat"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "images": ["one.png"]}, "image_spans"),
        (marked("What?", image="data:image/png;base64,???"), "not valid base64"),
        (marked("What?", image=7), "must be an image's path"),
    ],
)
def test_an_ambiguous_row_is_refused_with_its_cause(row, cause, folder):
    with pytest.raises(cachepipe.InputError, match=cause):
        corpus_of(folder, [row])


def test_a_row_reads_outside_its_folder_only_if_that_is_allowed(folder, tmp_path):
    (other := tmp_path / "data-private").mkdir()
    (other / "own.png").write_bytes(TWO)
    (folder / "link.png").symlink_to(other / "own.png")
    for name in (f"{other}/own.png", f"file://{other}/own.png", "../data-private/own.png", "link.png"):
        with pytest.raises(cachepipe.InputError, match="lies outside the data's folder"):
            corpus_of(folder, [marked("", image=name)])
        assert contents(corpus_of(folder, [marked("", image=name)], image_folders=[str(other)]))[0][0] == [TWO]
    assert contents(corpus_of(folder, [marked("", image="own.png")], image_folders=[str(other)]))[0][0] == [TWO]
    os.mkfifo(folder / "pipe.png")
    with pytest.raises(cachepipe.InputError, match="does not exist"):
        corpus_of(folder, [marked("", image="pipe.png")])


def test_a_url_is_fetched_only_if_that_is_allowed(folder):
    requests = []

    def answer(route, *_):
        requests.append(route)
        return (200, {}, ONE) if route.startswith("/one.png") else (404, {}, b"")

    with serving(answer) as url:
        rows = [marked("", image=f"{url}/{name}?signature=secret") for name in ("one.png", "gone.png")]
        with pytest.raises(cachepipe.InputError, match="allow_image_urls") as refusal:
            corpus_of(folder, rows)
        assert not requests and "secret" not in str(refusal.value)
        kept, gone = corpus_of(folder, rows, allow_image_urls=True, skip_bad_rows=True).read(0, 2)
    assert kept.content.images[0].read() == ONE and gone.content == Skipped("bad_row")


def test_a_remote_file_has_its_images_beside_it():
    files = {"/set/one%23.png": ONE, "/own.png": TWO}
    for name, image in (("good", "one#.png"), ("bad", "../own.png")):
        files[f"/set/{name}.jsonl"] = json.dumps(marked("", image=image)).encode()
    with serving(lambda route, *_: (200, {}, files[route]) if route in files else (404, {}, b"")) as url:
        assert contents(open_corpus(DataSettings(sources=f"{url}/set/good.jsonl")))[0][0] == [ONE]
        with pytest.raises(cachepipe.InputError, match="lies outside"):
            open_corpus(DataSettings(sources=f"{url}/set/bad.jsonl"))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_stored_index_notices_an_image_that_changes_or_appears(name, folder, monkeypatch):
    rows = [marked("What?", image=each) for each in ("one.png", "later.png")]
    (folder / name).write_text(json.dumps(rows) if name == "rows.json" else "\n".join(map(json.dumps, rows)))

    def fingerprint():
        return open_corpus(DataSettings(sources=str(folder / name), skip_bad_rows=True)).sources[0].fingerprint

    seen = [fingerprint(), fingerprint()]
    for path, data in (("one.png", TWO), ("later.png", ONE), ("later.png", ONE)):
        (folder / path).write_bytes(data)
        seen.append(fingerprint())
    assert [seen.index(each) for each in seen] == [0, 0, 2, 3, 3]


def test_a_picture_is_decoded_as_a_viewer_shows_it():
    upright = np.asarray(Pillow.open(io.BytesIO(ONE)))
    exif = Pillow.Exif()
    exif[0x0112] = 6
    turned, grey = Pillow.fromarray(np.rot90(upright)), upright[..., 0]
    for format in ("PNG", "TIFF", "WEBP", "JPEG"):
        image = Image.of(encoded(turned, format, exif=exif, lossless=True, quality=100, subsampling=0))
        assert (image.height, image.width) == upright.shape[:2]
        assert np.abs(np.asarray(image.decode()) - upright.astype(int)).mean() < 1
        assert b"Exif" not in base64.b64decode(image.thumbnail().partition(",")[2])
    sixteen_bits = Image.of(encoded(Pillow.fromarray(grey.astype(np.uint16) * 257)))
    assert np.array_equal(np.asarray(sixteen_bits.decode())[..., 1], grey)
    assert Image.of(encoded(Pillow.new("RGBA", (4, 4)))).decode().getpixel((0, 0)) == (255, 255, 255)
    assert Image.of(encoded(Pillow.new("CMYK", (4, 4)), "JPEG")).decode().getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.slow
def test_text_needs_no_image_library(seeing, album, tmp_path):
    script = "import sys; sys.modules['PIL'] = None; from cachepipe.cli.main import main; main()"

    def run(*words):
        return subprocess.run([sys.executable, "-c", script, *map(str, words)], capture_output=True, text=True)

    text = tiny.write_rows(tmp_path / "text.jsonl", tiny.rows(4))
    for words in (
        ("cache", "--teacher", seeing(), "--data", text, "--out", tmp_path / "c"),
        ("train", "--student", seeing(), "--manifest", tmp_path / "c", "--steps", 1, "--out", tmp_path / "run"),
    ):
        assert (ran := run(*words)).returncode == 0, ran.stderr
    ran = run("cache", "--teacher", seeing(), "--data", album.file, "--out", tmp_path / "refused")
    assert ran.returncode == 2 and "[images]" in ran.stderr
