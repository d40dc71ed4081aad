"""Mark one reply: extract its answer, and compare that with the teacher's answer and the gold answer."""

import json
import math
import re
import runpy
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import xxhash

from cachepipe.config.evaluation import AnswerSettings
from cachepipe.errors import InputError, first_line
from cachepipe.student.answers.prompts import Prompt
from cachepipe.student.answers.replies import Reply

_NUMBER = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|[1-9]\d*|0)(\.\d+)?|\.\d+)([eE][-+]?\d{1,4})?", re.ASCII)
_RUN = 4  # the tokens in a run whose repeats are counted


@dataclass(frozen=True)
class Marks:
    """One reply's part in each figure. A figure that does not apply to its prompt is None."""

    figures: dict[str, float | None]
    field_agreement: dict[str, bool]
    field_accuracy: dict[str, bool]


class Marker:
    """Marks replies by the rules in `[answers]`. The constructor runs the scorer's file."""

    def __init__(self, settings: AnswerSettings) -> None:
        self._pattern = re.compile(settings.answer_pattern) if settings.answer_pattern else None
        self._gold_name = (settings.gold_field or "").rpartition(".")[2].casefold()
        self._scorer = _load_scorer(settings.scorer) if settings.scorer else None

    def marks(self, prompt: Prompt, reply: Reply) -> Marks:
        teacher, own = prompt.teacher, self._answer(reply)
        of_teacher, gold = self._answer(teacher) if teacher else None, self._gold(prompt)
        right = None if gold is None else self._equals_gold(own, gold, of_teacher)
        teacher_right = self._equals_gold(of_teacher, gold, of_teacher) if teacher and gold is not None else None
        expects_calls = bool(teacher and teacher.tool_calls)
        expects_json = _is_structured(of_teacher) or _is_structured(gold)
        if not teacher and gold is None:
            expects_json = reply.answer.lstrip().startswith(("{", "["))
        figures = {
            "accuracy": right,
            "agreement": (own is not None and own == of_teacher) if teacher else None,
            "score": self._score(prompt, reply),
            "right_to_wrong": None if teacher_right is None else teacher_right and not right,
            "wrong_to_right": None if teacher_right is None else right and not teacher_right,
            "answer_found": own is not None if self._pattern else None,
            "valid_json": _is_structured(own) if expects_json and not expects_calls else None,
            "valid_tool_calls": _has_valid_calls(prompt, reply) if expects_calls else None,
            "unfinished": not reply.is_finished,
            "repetition": _repetition(reply.token_ids),
            "length": len(reply.token_ids),
            "teacher_accuracy": teacher_right,
            "teacher_score": self._score(prompt, teacher) if teacher else None,
            "teacher_unfinished": not teacher.is_finished if teacher else None,
            "teacher_length": len(teacher.token_ids) if teacher else None,
        }
        return Marks(figures, _equal_fields(own, of_teacher), _equal_fields(own, gold))

    def _answer(self, reply: Reply) -> object:
        """Return a reply's answer in a form that `==` compares, or None if the pattern finds no answer."""
        text = reply.answer if reply.tool_calls else self._extract(reply.answer)
        return None if text is None else comparable(text)

    def _gold(self, prompt: Prompt) -> object:
        """Return the gold answer. It may be bare, or inside a longer text that the pattern fits."""
        if prompt.gold is None:
            return None
        return comparable((isinstance(prompt.gold, str) and self._extract(prompt.gold)) or prompt.gold_text or "")

    def _equals_gold(self, answer: object, gold: object, of_teacher: object) -> bool:
        """A plain gold answer to a JSON task is for the field of the same name, or for the teacher's only field."""
        is_json_task = isinstance(answer, dict) and (of_teacher is None or isinstance(of_teacher, dict))
        if not is_json_task or _is_structured(gold):
            return answer == gold
        own, expected = _fields(answer), list(_fields(of_teacher))
        named = [name for name in expected or own if name.rpartition(".")[2].casefold() == self._gold_name]
        if len(names := named or expected) != 1:
            return False
        value = own.get(names[0])
        return (comparable(str(value[0] if isinstance(value, tuple) else value)) == gold) and value is not None

    def _extract(self, text: str) -> str | None:
        """Return the first group of the pattern's last match, or the whole match if no group took part."""
        if not self._pattern:
            return text
        if not (matches := list(self._pattern.finditer(text))):
            return None
        return next((group for group in matches[-1].groups() if group is not None), matches[-1][0])

    def _score(self, prompt: Prompt, reply: Reply) -> float | None:
        if not self._scorer:
            return None
        teacher = prompt.teacher and prompt.teacher.answer
        example = {"prompt": prompt.text, "teacher": teacher, "gold": prompt.gold, "row": dict(prompt.row.others)}
        try:
            score = self._scorer(reply.answer, example)
        except Exception as error:  # the user's own code
            problem = f"The scorer raised {type(error).__name__} on {prompt.source}: {first_line(error)}."
            cure = f"Make it return a score for any reply, even a broken one. This one was {reply.answer[:80]!r}."
            if isinstance(error, KeyError):
                cure += f" The keys of example['row'] are {list(prompt.row.others)}."
            raise InputError(problem, cure) from error
        if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
            raise InputError(f"The scorer returned {score!r:.60} for {prompt.source}. Return a number or a bool.")
        return None if score is None else float(score)


def comparable(text: str) -> object:
    """Return a JSON object or array by value, a number by value, and other text without its case and extra space."""
    text = unicodedata.normalize("NFC", text.strip())  # a file may store accents as separate characters
    if _NUMBER.fullmatch(text):
        return Decimal(text.replace(",", ""))
    if text.startswith(("{", "[")):
        with suppress(ValueError, ArithmeticError, RecursionError):
            return _by_value(json.loads(text, parse_float=Decimal))
    return " ".join(text.split()).casefold()


def _by_value(value: object) -> object:
    """Refuse NaN and Infinity, which are not JSON, and keep `true` from being equal to 1."""
    if isinstance(value, dict):
        return {key: _by_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_by_value(item) for item in value]
    if isinstance(value, float):
        raise ValueError(value)
    return (value,) if isinstance(value, bool) else value


def _is_structured(answer: object) -> bool:
    return isinstance(answer, dict | list)


def _equal_fields(answer: object, expected: object) -> dict[str, bool]:
    """For each field of the expected answer, return whether this answer has it with the same value."""
    own = _fields(answer)
    return {name: name in own and own[name] == value for name, value in _fields(expected).items()}


def _fields(answer: object) -> dict[str, object]:
    """Name an object's values by their paths. In a list of objects, a field holds the list of all their values."""
    if isinstance(answer, list):
        listed: dict[str, list[object]] = {}
        for name, value in (field for item in answer for field in _fields(item).items()):
            listed.setdefault(name, []).append(value)
        return dict(listed)
    fields: dict[str, object] = {}
    for key, value in answer.items() if isinstance(answer, dict) else ():
        inner = _fields(value) if isinstance(value, dict) else {}
        fields |= {f"{key}.{name}": each for name, each in inner.items()} or {key: value}
    return fields


def _has_valid_calls(prompt: Prompt, reply: Reply) -> bool:
    """Return whether the reply has tool calls that parse, and that name only tools which the prompt offers."""
    offered = {tool.get("function", tool).get("name") for tool in (prompt.chat and prompt.chat.tools) or ()}
    return bool(reply.tool_calls) and all(call.name in offered or not offered for call in reply.tool_calls)


def _repetition(token_ids: tuple[int, ...]) -> float:
    """Return the share of the runs of four tokens that also occur earlier in the reply."""
    runs = [token_ids[start : start + _RUN] for start in range(len(token_ids) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def scorer_record(name: str) -> str:
    """Identify a scorer by its function's name and its file's content, without its path."""
    file, _, function = name.rpartition(":")
    return f"{function} in a file with the hash {xxhash.xxh3_64_hexdigest(Path(file).expanduser().read_bytes())}"


def _load_scorer(name: str) -> Callable[[str, dict[str, Any]], Any]:
    file, _, function = name.rpartition(":")
    try:
        scorer = runpy.run_path(str(Path(file).expanduser())).get(function)
    except Exception as error:  # the user's own code
        raise InputError(f"Cannot run the scorer {file}: {type(error).__name__}: {first_line(error)}.") from error
    if not callable(scorer):
        raise InputError(f"{file} has no function {function!r}.", f"Define {function}(reply, example) in it.")
    return scorer  # type: ignore[no-any-return]
