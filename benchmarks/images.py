"""Distil SmolVLM-500M into SmolVLM-256M on pictures of shapes: agreement, bytes, waiting for data, and memory.

Both models see a picture as one tile of 512 pixels.
"""

import json
import random
import re
import shutil
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import cachepipe
from benchmarks import harness
from tests.tiny import write_rows

TEACHER, STUDENT = "HuggingFaceTB/SmolVLM-500M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")
SIDES = {"triangle": 3, "square": 4, "circle": 64}
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six")
SIZE = 640, 480


def draw(rng, path):
    """Draw two to four shapes in a row, each in its own colour. Returns a question about them, and its answer."""
    shapes = [(colour, rng.choice(list(SIDES))) for colour in rng.sample(COLOURS, rng.randint(2, 4))]
    picture = Image.new("RGB", SIZE, "white")
    width = SIZE[0] // len(shapes)
    for place, (colour, shape) in enumerate(shapes):
        radius = rng.randint(45, 72)
        centre = place * width + rng.randint(radius, width - radius), rng.randint(radius, SIZE[1] - radius)
        ImageDraw.Draw(picture).regular_polygon((*centre, radius), SIDES[shape], fill=colour)
    picture.save(path, quality=90)
    colour, shape = rng.choice(shapes)
    return rng.choice(
        [
            ("How many shapes are there?", str(len(shapes))),
            ("What color is the leftmost shape?", shapes[0][0]),
            ("What color is the rightmost shape?", shapes[-1][0]),
            (f"What is the {colour} shape?", shape),
        ]
    )


def dataset(folder, name, count):
    rng, rows = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        question, answer = draw(rng, folder / name / f"{number}.jpg")
        rows.append({"image": f"{name}/{number}.jpg", "prompt": question, "gold": answer})
    return rows


def agreement(options):
    """Run `distill`, and judge its student again with each question on the next picture, which it cannot have seen."""
    out, dtype = options.out, options.dtype
    test = dataset(out, "test", options.test_pictures)
    settings = {f"{role}.processor_kwargs": ONE_TILE for role in ("teacher", "student")}
    settings |= {
        "teacher.dtype": dtype,
        "student.dtype": dtype,
        "sample.max_new_tokens": 24,
        "data.eval_fraction": 0.04,
    }
    result = cachepipe.distill(
        teacher=TEACHER,
        student=STUDENT,
        data=write_rows(out / "train.jsonl", dataset(out, "train", options.pictures)),
        test=write_rows(out / "test.jsonl", test),
        gold_field="gold",
        epochs=2,
        out=out / "job",
        settings=settings,
    )
    for name, answers in (("before", result.answers_before), ("after", result.answers)):
        note = f"standard error {answers.standard_errors['agreement']:.3f}, on {answers.prompts} pictures"
        harness.report(f"agreement with the teacher {name}", answers.agreement, note=note)
    cache = cachepipe.open_cache(result.cache).counts
    harness.report("bytes per image", cache.image_bytes / cache.images)
    harness.report("bytes per learned token, besides images", cache.bytes_per_token)
    harness.report("bytes per document, besides images", cache.shard_bytes / cache.documents)
    harness.report("share of a step that waits for data", waiting(Path(result.run)), at_most=0.05)

    lines = [json.loads(line) for line in (out / "job" / "test-replies.jsonl").read_text().splitlines()]
    for name, student in (("before", STUDENT), ("after", result.model)):
        own = {key: value for key, value in settings.items() if key.startswith(("student.", "sample."))}
        replies = cachepipe.sample(
            student=student,
            data=out / "test.jsonl",
            out=out / f"{name}.jsonl",
            settings=own | {"sample.temperature": 0},
        )
        pairs = zip(lines, map(json.loads, Path(replies.out).read_text().splitlines()), strict=True)
        share = fmean(key_words(theirs) == key_words(ours) for theirs, ours in pairs)
        harness.report(f"replies with the teacher's numbers, colours and shapes, in any form, {name}", share)
    swapped = [line | {"images": other["images"]} for line, other in zip(lines, [*lines[1:], lines[0]], strict=True)]
    control = cachepipe.evaluate(
        student=result.model,
        generate=True,
        data=write_rows(out / "swapped.jsonl", swapped),
        settings={"student.dtype": dtype},
    )
    harness.report("agreement after, on the wrong pictures", control.answers.agreement)
    print(f"The export, in plain transformers: {test[0]['prompt']} {plain_reply(result.model, out, test[0])!r}")


def key_words(line):
    """Return the numbers, colours and shapes in a reply, apart from those that its question names."""
    reply, question = (set(re.findall(r"[a-z]+|\d+", line[name].lower())) for name in ("decoded", "prompt"))
    reply = {str(NUMBERS.index(word)) if word in NUMBERS else word for word in reply}
    return {word for word in reply - question if word.isdigit() or word in (*COLOURS, *SIDES)}


def waiting(run):
    """Return the share of all steps' time that went to waiting for data, the first step included."""
    steps = [
        each for each in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if each["kind"] == "train"
    ]
    tokens = [after["tokens"] - before["tokens"] for before, after in zip([{"tokens": 0}, *steps], steps, strict=False)]
    seconds = sum(count / step["tokens_per_second"] for count, step in zip(tokens, steps, strict=True))
    return sum(step["data_wait_seconds"] for step in steps) / seconds


def plain_reply(folder, pictures, row):
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    content = [{"type": "image", "image": str(pictures / row["image"])}, {"type": "text", "text": row["prompt"]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    return processor.decode(model.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :])


def narrow_model(folder):
    """Save SmolVLM with one narrow block in each part. It has the real processor, so an image takes as much memory."""
    config = AutoConfig.from_pretrained(STUDENT)
    narrow = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config.vision_config.update(narrow)
    config.text_config.update(narrow | {"num_key_value_heads": 1, "head_dim": 32})
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoProcessor.from_pretrained(STUDENT, **ONE_TILE).save_pretrained(folder)
    return folder


def memory(options):
    """Cache and train for a whole epoch on the pictures, and on ten times as many."""
    out, peaks = options.out / "memory", []
    shutil.rmtree(out, ignore_errors=True)
    model = narrow_model(out / "model")
    for count in (options.memory_pictures, 10 * options.memory_pictures):
        rows = [{"completion": row.pop("gold"), **row} for row in dataset(out, f"pictures-{count}", count)]
        data, cache = write_rows(out / f"{count}.jsonl", rows), out / f"cache-{count}"
        _, caching = harness.measured_command("cache", "--teacher", model, "--data", data, "--out", cache)
        flags = "--manifest", cache, "--batch-tokens", 2048, "--out", out / f"run-{count}"
        peaks.append((caching, harness.measured_command("train", "--student", model, *flags)[1]))
    for name, few, many in zip(("cache", "train"), *peaks, strict=True):
        note = f"{few / 2**20:.0f} and {many / 2**20:.0f} MiB"
        harness.report(f"{name}: peak memory at ten times the images", many / few, at_most=1.1, note=note)


def own_cache(options):
    """Measure the teacher against its own exact cache, in fp32, and against it with two pictures swapped."""
    out = options.out / "own-cache"
    shutil.rmtree(out, ignore_errors=True)
    rows = [{"completion": row.pop("gold"), **row} for row in dataset(out, "pictures", 4)]
    swapped = [row | {"image": other["image"]} for row, other in zip(rows, rows[::-1], strict=True)]
    caches = [
        cachepipe.build_cache(
            teacher=TEACHER,
            data=write_rows(out / f"{name}.jsonl", own),
            out=out / name,
            exact=True,
            unit_rows=4,
            settings={"teacher.processor_kwargs": ONE_TILE, "cache.exact_dtype": "fp32", "teacher.dtype": "fp32"},
        )
        for name, own in (("own", rows), ("swapped", swapped))
    ]
    for layout in ("packed", "padded"):
        settings = {"student.processor_kwargs": ONE_TILE, "student.layout": layout, "student.dtype": "fp32"}
        measured = cachepipe.evaluate(student=TEACHER, manifest=caches[0], split="all", settings=settings)
        harness.report(f"the teacher's KL to its own cache, {layout}", measured.forward_kl, at_most=1e-5)
    own, other = (torch.cat([each.targets.dense() for each in cachepipe.open_cache(cache)]) for cache in caches)
    harness.report("the same with swapped pictures", (own * (own.log() - other.log())).sum(1).mean().item())


def main():
    parts = {part.__name__: part for part in (agreement, memory, own_cache)}
    parser = harness.parser(__doc__)
    parser.add_argument("out", type=Path, help="a folder for the pictures and the job. Running again resumes.")
    parser.add_argument("--pictures", type=int, default=200)
    parser.add_argument("--test-pictures", type=int, default=80)
    parser.add_argument("--memory-pictures", type=int, default=2000, help="with far fewer, a batch is not full")
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    harness.describe(options.device)
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
