"""Read the context that only the teacher sees: its system prompt, and its example chats."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cachepipe.config.data import DataSettings, RenderSettings
from cachepipe.config.migrate import PROMPT_ONCE_KEY, SYSTEM_PROMPT_KEY, hashed
from cachepipe.config.recipe import Recipe
from cachepipe.config.storage import StorageSettings
from cachepipe.core.images import ImageTokens
from cachepipe.data.reading.corpus import open_corpus
from cachepipe.data.reading.messages import chat_fields
from cachepipe.data.rendering.context import TeacherContext, make_renderer
from cachepipe.data.rendering.renderer import Renderer
from cachepipe.data.rendering.split import Splitter
from cachepipe.data.rows import Chat, Message, Row, Skipped, Tokens, as_context, list_fields
from cachepipe.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)
_MOST_EXAMPLES = 4096


def teacher_renderer(
    recipe: Recipe,
    tokenizer: "PreTrainedTokenizerBase",
    positions: int | None,
    data: RenderSettings | None = None,
    processor: ImageTokens | None = None,
) -> Renderer:
    """Return a renderer with all of the teacher's context. The teacher reads each prompt's `for_teacher`.

    `positions` is the teacher's context length. `data` replaces the recipe's `[data]`.
    """
    data = data or recipe.data
    return make_renderer(
        tokenizer, data, read_teacher_context(recipe), positions, Splitter(data.eval_fraction), processor
    )


def read_teacher_context(recipe: Recipe, begun: Mapping[str, Any] | None = None) -> TeacherContext:
    """Read the files that `[teacher]` names. `begun` holds the `TeacherContext.record` of the work being resumed."""
    teacher, begun = recipe.teacher, begun or {}
    prompt = teacher.system_prompt or ""
    if teacher.system_prompt_file is not None:
        prompt = read_text_setting(teacher.system_prompt_file, "--system-prompt")
    repeats_prompt = bool(begun.get(SYSTEM_PROMPT_KEY)) and PROMPT_ONCE_KEY not in begun
    if teacher.examples is None:
        return TeacherContext(prompt, repeats_prompt=repeats_prompt)
    examples = _read_examples(teacher.examples, prompt, recipe.storage)
    digest = hashed(json.dumps(chat_fields(Chat(examples)), default=str))
    return TeacherContext(prompt, examples, digest, repeats_prompt)


def read_text_setting(path: str, flag: str) -> str:
    """Read the text file that a `flag` names, without the white space around its text."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig").strip()
    except OSError as error:
        raise InputError(f"{flag} takes a file, and cannot read {path!r:.80}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{flag}: {path} is not UTF-8 text. Save it as UTF-8.")
    if not text:
        raise InputError(f"{flag}: {path} is empty.")
    return text


def _read_examples(path: str, system_prompt: str, storage: StorageSettings) -> tuple[Message, ...]:
    """Return the turns of all example chats in order, with no reply marked as learned."""
    try:
        corpus = open_corpus(DataSettings.model_validate({"sources": path, "max_rows": _MOST_EXAMPLES + 1}), storage)
        rows = corpus.read(0, _MOST_EXAMPLES + 1)
    except InputError as error:
        advice = "The settings in [data] do not apply to examples, so use the usual field names."
        raise InputError(f"--examples: {error.problem}", advice * ("data." in error.problem) or "") from None
    corpus.remove_copies()
    if len(rows) > _MOST_EXAMPLES:
        raise InputError(f"--examples: {path} has more than {_MOST_EXAMPLES:,} rows. Keep the best few.")
    chats = [_example(row) for row in rows if not isinstance(row.content, Skipped)]
    if not chats:
        raise InputError(f"--examples: {path} has only blank rows.")
    messages = [message for chat in chats for message in chat.messages]
    left_out = {repr(name) for row in rows for name in row.unread} | {"tool schemas" for chat in chats if chat.tools}
    left_out |= {"system messages" for each in messages if each.is_system and each.content.strip() != system_prompt}
    if left_out:
        log.warning("The teacher sees only the turns of the examples, and not their %s.", ", ".join(sorted(left_out)))
    return tuple(as_context(message for message in messages if not message.is_system))


def _example(row: Row) -> Chat:
    chat = row.content.original if isinstance(row.content, Tokens) else row.content
    turns = [message for message in chat.messages if not message.is_system] if isinstance(chat, Chat) else []
    if not (turns and turns[0].role == "user" and turns[-1].role == "assistant" and not turns[-1].blank):
        raise InputError(
            f"--examples: {row.location} is not a prompt with its reply; fields found: {list_fields(row.fields)}.",
            "Give each example `prompt` and `completion`, or `messages` that end with a reply.",
        )
    assert isinstance(chat, Chat)
    if chat.images:
        raise InputError(f"--examples: {row.location} has an image. Examples may have only text.")
    if chat.rejected:
        raise InputError(f"--examples: {row.location} is marked as a bad reply ({chat.rejected}). Remove the row.")
    return chat
