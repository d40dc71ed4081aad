"""`distill` in a few minutes, on generated data: a small model learns to name the topic of a request."""

import json
import random
from itertools import product
from pathlib import Path

from cachepipe.api.functions import distill
from cachepipe.results.distill import DistillResult
from cachepipe.runtime.durable import replace_text

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES, TRAINING_PROMPTS, TEST_PROMPTS = 16, 96, 32
_CITIES = ("Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Denver", "Sydney", "Nairobi")
_OPENINGS = ("", "Hello. ", "Quick question. ", "Hi there. ")
_MESSAGES = {
    "weather": (
        "Will it rain in {} tomorrow?",
        "How cold is it in {} today?",
        "Is it going to be sunny in {}?",
        "What is the forecast for {}?",
    ),
    "music": (
        "Play a song about {}.",
        "Put on some jazz from {}.",
        "I want to hear a band from {}.",
        "Play the album recorded in {}.",
    ),
    "food": (
        "Find me a pizza place in {}.",
        "Where can I eat sushi in {}?",
        "Book a table for dinner in {}.",
        "I am hungry for noodles in {}.",
    ),
    "travel": (
        "Book a flight to {}.",
        "When is the next train to {}?",
        "I need a plane ticket to {}.",
        "Find a cheap hotel for my trip to {}.",
    ),
}


def run_demo(folder: Path) -> DistillResult:
    """Write the task's files in `folder`, and distil a student there, as a user would."""
    folder.mkdir(parents=True, exist_ok=True)
    rows, files = _rows(), {}
    for name, count in (("examples", EXAMPLES), ("prompts", TRAINING_PROMPTS), ("test", TEST_PROMPTS)):
        label = "completion" if name == "examples" else "topic"
        lines = [json.dumps({"prompt": message, label: topic}) + "\n" for message, topic in rows[:count]]
        files[name], rows = folder / f"topics-{name}.jsonl", rows[count:]
        replace_text(files[name], "".join(lines))
    task = f"Classify the user's request as one of: {', '.join(_MESSAGES)}. Reply with the label only."
    replace_text(folder / "topics-task.txt", task + "\n")
    return distill(
        teacher=TEACHER,
        student=STUDENT,
        data=files["prompts"],
        system_prompt=folder / "topics-task.txt",
        examples=files["examples"],
        choices=list(_MESSAGES),
        test=files["test"],
        gold_field="topic",
        epochs=2,
        out=folder / "topics",
        settings={"answers.max_new_tokens": 12, "log.example_tokens": 0, "eval.every": 0},
    )


def _rows() -> list[tuple[str, str]]:
    """Return distinct messages with their topics. Each group of four has one of each topic, in a random order."""
    rng, by_topic = random.Random(0), []
    for topic, templates in _MESSAGES.items():
        combinations = list(product(_OPENINGS, templates, _CITIES))
        rng.shuffle(combinations)
        by_topic.append([(opening + template.format(city), topic) for opening, template, city in combinations])
    return [row for group in zip(*by_topic, strict=True) for row in rng.sample(group, len(group))]
