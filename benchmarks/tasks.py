"""Whether a student does the job: one `distill` on SNIPS, and its default loss against the text and the logits alone.

SNIPS is a folder with train.jsonl and test.jsonl, whose rows have a `prompt` and an `intent`.
"""

import json
import random
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cachepipe
from benchmarks import harness
from benchmarks.methods import LARGE, SMALL
from cachepipe.api.distill import CE_WEIGHT
from tests.tiny import write_rows

EXAMPLES_PER_LABEL = 4
CONFIRMING = "Confirm the user's request in one sentence that repeats its details."
CONFIRMATIONS = {
    "Play some jazz from the sixties": "Sure, I will play some jazz from the sixties for you now.",
    "Will it rain in Oslo tomorrow?": "Sure, I will check whether it will rain in Oslo tomorrow.",
    "Book a table for two at a sushi bar": "Sure, I will book a table for two at a sushi bar for you.",
    "Give this novel four stars": "Sure, I will give this novel a rating of four stars.",
}


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def labelling(options):
    """Return the flags of `distill` for naming a request's intent. The examples are not among the training prompts."""
    rows, rng = read(options.snips / "train.jsonl"), random.Random(0)
    rng.shuffle(rows)
    labels = sorted({row["intent"] for row in rows})
    examples = [row for label in labels for row in [row for row in rows if row["intent"] == label][:EXAMPLES_PER_LABEL]]
    rng.shuffle(examples)
    prompts = [row for row in rows if row not in examples][: options.prompts]
    task = f"Classify the user's request as one of: {', '.join(labels)}. Reply with the label only."
    chats = [{"prompt": row["prompt"], "completion": row["intent"]} for row in examples]
    return files(options, "labels", task, chats, prompts) | {"choices": labels, "gold_field": "intent"}


def confirming(options):
    """Return the flags for a task with longer replies: a sentence that confirms the request."""
    prompts = random.Random(0).sample(read(options.snips / "train.jsonl"), options.prompts)
    chats = [{"prompt": prompt, "completion": reply} for prompt, reply in CONFIRMATIONS.items()]
    return files(options, "confirmations", CONFIRMING, chats, prompts) | {
        "scorer": f"{__file__}:overlap",
        "max_new_tokens": 48,
    }


def files(options, name, task, examples, prompts):
    (folder := options.out / name).mkdir(parents=True, exist_ok=True)
    (folder / "task.txt").write_text(task)
    flags = {"teacher": LARGE, "student": SMALL, "system_prompt": folder / "task.txt", "out": folder / "job"}
    flags |= {"examples": write_rows(folder / "examples.jsonl", examples)}
    test = random.Random(0).sample(rows := read(options.snips / "test.jsonl"), min(options.test_prompts, len(rows)))
    flags |= {"data": write_rows(folder / "prompts.jsonl", prompts), "test": write_rows(folder / "test.jsonl", test)}
    return flags | {"settings": dict(each.split("=", 1) for each in options.set)}


def overlap(reply, example):
    """The F1 score of a reply's words against the teacher's."""
    own, of_teacher = (Counter(text.lower().split()) for text in (reply, example["teacher"] or ""))
    return 2 * (own & of_teacher).total() / max(1, own.total() + of_teacher.total())


def plain_accuracy(folder, rows, max_new_tokens):
    """Decode greedily with transformers alone, in fp32."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, right = AutoTokenizer.from_pretrained(folder, padding_side="left"), 0
    for start in range(0, len(rows), 32):
        batch = rows[start : start + 32]
        chats = [[{"role": "user", "content": row["prompt"]}] for row in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[
            :, inputs["input_ids"].shape[1] :
        ]
        replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
        right += sum(reply.strip().lower() == row["intent"] for reply, row in zip(replies, batch, strict=True))
    return right / len(rows)


def accuracy(options):
    made = cachepipe.distill(**(flags := labelling(options)))
    answers = made.answers
    note = f"± {answers.standard_errors['accuracy']:.3f}, on {answers.prompts} requests"
    harness.report("the student's accuracy", answers.accuracy, at_least=0.92, note=note)
    harness.report("the teacher's accuracy", answers.teacher_accuracy)
    harness.report("the untrained student's accuracy", made.answers_before.accuracy)
    plain = plain_accuracy(made.model, read(flags["test"]), answers.max_new_tokens)
    harness.report("the export's accuracy in plain transformers", plain)


def losses(task, figure, options):
    """Every run has the other settings that `distill` chose. The seeds differ in the order of the documents."""
    made = cachepipe.distill(**(flags := task(options)))
    run, judging = Path(made.run), {key: flags[key] for key in ("gold_field", "scorer") if key in flags}
    loading = {key: value for key, value in flags["settings"].items() if key.startswith("student.")}
    for name, ce_weight in (("text alone", 1), ("logits alone", 0), ("the default", CE_WEIGHT)):
        values = []
        for seed in range(3):
            quick = {
                "answers.data": [],
                "answers.gold_field": None,
                "answers.scorer": None,
                "answers.prompts": None,
            }
            quick |= {"eval.every": 0, "log.example_tokens": 0}
            out = run.parents[1] / f"{ce_weight}-{seed}"
            trained = cachepipe.train(
                recipe=run / "recipe.toml", out=out, ce_weight=ce_weight, seed=seed, settings=quick
            )
            data = run.parent / "test-replies.jsonl"
            judged = cachepipe.evaluate(generate=True, student=trained, data=data, settings=loading, **judging)
            values.append(judged.answers.value(figure))
        error = f"standard error over prompts {judged.answers.standard_errors[figure]:.3f}"
        harness.report(
            f"{task.__name__}, {name}: {figure}", values, note=f"mean {statistics.fmean(values):.3f}, {error}"
        )


def main():
    parts = {
        "accuracy": accuracy,
        "label_losses": partial(losses, labelling, "accuracy"),
        "reply_losses": partial(losses, confirming, "score"),
    }
    parser = harness.parser(__doc__)
    parser.add_argument("snips", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the work, from which a rerun resumes")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--test-prompts", type=int, default=700)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the recipe")
    options = parser.parse_args()
    harness.describe(options.device)
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
