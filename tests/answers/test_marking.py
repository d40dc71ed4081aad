"""The rules for comparing answers, tool calls, and the statistics."""

import json
import math

import numpy as np
import pytest

from cachepipe.config.data import RenderSettings
from cachepipe.config.evaluation import AnswerSettings
from cachepipe.config.recipe import load_recipe
from cachepipe.core.significance import passes_sign_test
from cachepipe.data import Renderer
from cachepipe.student.answers.figures import judge
from cachepipe.student.answers.marking import Marker, comparable
from cachepipe.student.answers.prompts import prompts_from_data
from cachepipe.student.answers.replies import ReplyReader
from tests import tiny
from tests.answers.scripted import END, figure, mean_and_error

TOOL_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}',
).replace("{% for m", "{% if tools %}{{ tools | tojson }}{% endif %}{% for m")


def judged(rows, texts, folder, template=tiny.TEMPLATE, **settings):
    """Judge these replies, as if a model had written them."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    reader = ReplyReader(tokenizer, Renderer(tokenizer, RenderSettings()))
    recipe = load_recipe(flags={"answers": settings | {"data": str(tiny.write_rows(folder / "rows.jsonl", rows))}})
    prompts, (inputs,) = prompts_from_data(recipe, reader, "eval", None).rendered([(reader.renderer, None)])
    replies = [
        reader.generated(
            prompt.row, own.input_ids, np.array(tokenizer(text + END)["input_ids"]), [tokenizer.eos_token_id]
        )
        for prompt, own, text in zip(prompts.items, inputs, texts, strict=True)
    ]
    return judge(prompts, replies, Marker(AnswerSettings(**settings)), 99).answers


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        (" New  York\n", "new york", True),
        ("caf\u00e9", "cafe\u0301", True),
        ("yes.", "yes", False),
        ("1,200.50", "1200.5", True),
        ("007", "7", False),
        ("12345678901234567890", "12345678901234567891", False),
        ('{"a": [1, 2.0], "b": null}', '{"b":null,"a":[1,2]}', True),
        ('{"a": true}', '{"a": 1}', False),
        ('{"a": "X"}', '{"a": "x"}', False),
        ("[1, 2]", "[2, 1]", False),
    ],
)
def test_what_counts_as_the_same_answer(first, second, is_equal):
    assert (comparable(first) == comparable(second)) == is_equal


@pytest.mark.parametrize("text", ['{"a": NaN}', '{"a": 1} and more', "```json\n{}\n```", "[" * 100_000])
def test_what_is_not_json(text):
    assert isinstance(comparable(text), str)


def test_tool_calls_are_compared_by_name_and_by_argument(tmp_path):
    call = {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}
    said = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
    rows = [{"messages": [{"role": "user", "content": str(n)}, said], "tools": tools} for n in range(5)]
    calls = [
        call | {"arguments": {"days": 2, "city": "Oslo"}},
        call | {"arguments": {"city": "Rome", "days": 2}},
        call | {"name": "invented"},
    ]
    texts = [f"<tool_call>\n{text}\n</tool_call>" for text in [*map(json.dumps, calls), '{"name": "weather", "argu']]
    answers = judged(rows, [*texts, "It rains."], tmp_path, TOOL_TEMPLATE)
    assert figure(answers, "valid_tool_calls") == mean_and_error([1, 1, 0, 0, 0])
    assert (answers.agreement, answers.valid_json) == (1 / 5, None)
    fields = {name: each.value for name, each in answers.field_agreement.items()}
    assert fields == {"name": 2 / 5, "arguments.city": 2 / 5, "arguments.days": 3 / 5}


def test_repeats_of_a_prompt_do_not_shrink_the_error(tmp_path):
    rows = [{"prompt": prompt, "completion": "x", "gold": "y"} for prompt in "abc" for _ in range(4)]
    answers = judged(rows, "yyyyyyyyxxxx", tmp_path, gold_field="gold")
    assert figure(answers, "accuracy") == mean_and_error([1, 1, 0])
    assert answers.against_teacher.outcome == "noise"


def test_a_graded_score_is_compared_by_a_t_test(tmp_path):
    (tmp_path / "check.py").write_text("def score(reply, example):\n    return len(reply) / 10\n")
    rows, scorer = [{"prompt": prompt, "completion": "x"} for prompt in "abcd"], f"{tmp_path}/check.py:score"
    for lengths, outcome in (([5, 6, 5, 7], "better"), ([2, 1, 1, 9], "noise")):
        verdict = judged(rows, ["y" * n for n in lengths], tmp_path, scorer=scorer).against_teacher
        assert (verdict.difference, verdict.standard_error) == mean_and_error([(n - 1) / 10 for n in lengths])
        assert verdict.outcome == outcome


def test_the_sign_test_is_the_exact_binomial_test():
    for wins in range(40):
        for losses in range(40):
            tail = sum(math.comb(wins + losses, n) for n in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
            assert passes_sign_test(wins, losses) == (2 * tail < 0.05)


@pytest.mark.parametrize(
    ("gold", "teacher", "reply", "expected"),
    [
        ("Weather", '{"intent": "weather", "city": "Oslo"}', '{"city": "Rome", "intent": "weather"}', (1, 1)),
        ("weather", '{"kind": "weather"}', '{"kind": "music"}', (0, 1)),
        ("weather", '{"kind": "weather"}', '{"intent": "weather"}', (0, 1)),
        ("weather", '{"kind": "weather", "city": "weather"}', '{"kind": "weather"}', (0, 0)),
        ("weather", "weather", '{"intent": "weather"}', (0, 1)),
        ("none", '{"intent": "none"}', "{}", (0, 1)),
        (2, '{"intent": 2.0}', '{"intent": 2}', (1, 1)),
        (True, '{"intent": true}', '{"intent": 1}', (0, 1)),
        ("weather", None, '{"intent": "weather", "city": "Oslo"}', (1, None)),
    ],
)
def test_a_plain_gold_answer_is_compared_with_its_field_of_a_json_reply(gold, teacher, reply, expected, tmp_path):
    row = {"prompt": "Will it rain?", "Intent": gold} | ({"completion": teacher} if teacher else {})
    answers = judged([row], [reply], tmp_path, gold_field="Intent")
    assert (answers.accuracy, answers.teacher_accuracy) == expected
