"""Turn a raw row into a `Row`: its content, the teacher's context, and the names of the fields that were not read."""

import json
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from cachepipe.config.data import FieldNames
from cachepipe.data.reading.fields import RowState
from cachepipe.data.reading.image_files import ImageLog, ImageReader
from cachepipe.data.reading.parts import read_text
from cachepipe.data.reading.paths import Place, Steps, find, is_path, names_along, without
from cachepipe.data.reading.raw_rows import BadRowError, MissingFieldError, RawRow, RowWithUnnamedCells, too_deep_error
from cachepipe.data.reading.row_images import refuse_images_in
from cachepipe.data.reading.sampled_lines import carried_names, fields_to_carry, with_own_split
from cachepipe.data.reading.shapes import read_content
from cachepipe.data.reading.token_ids import TEACHER_SYSTEM
from cachepipe.data.rows import Chat, Row, Skipped, Tokens, images_of, is_filled, list_fields
from cachepipe.errors import InputError

log = logging.getLogger(__name__)

UNNAMED_COLUMN = "(no name)"
REVISED = "+2"  # a suffix on a source's fingerprint, if `RowState.revises` applies to one of its rows
MAX_WARNINGS = 5
_MAX_SEEN_FIELDS = 1000
_SPEAKER_KEYS, _REPLIERS = ("role", "from", "type"), ("assistant", "model", "gpt", "ai")
_LABEL_KEYS = (*_SPEAKER_KEYS, "name", "cache_control")  # these only label a text, and are not content


@dataclass
class RowParser:
    """Parses the raw rows of one file or stream, and reports or skips the broken ones."""

    source: str  # the source's name for display
    file: str  # the file's name within a source of several files, or empty
    location: str  # the path or URL, for messages
    names: FieldNames
    skip_bad_rows: bool
    cells_are_text: bool = False  # true for CSV and TSV
    context_field: str | None = None
    ignored: tuple[str, ...] = ()  # `data.ignore_fields`, in lower case
    earlier_rules: bool = False  # see `RowState.revises`
    teacher_only_system: bool = False
    keeps_others: bool = False  # whether to fill `Row.others`
    image_field: str | None = None
    image_reader: ImageReader | None = None
    image_log: ImageLog | None = None  # if set, it gathers the images of the rows
    revised: bool = False  # whether `RowState.revises` has applied to any row so far
    warnings_left: int = MAX_WARNINGS
    seen_fields: dict[str, None] = field(default_factory=dict)  # an ordered set, for `check_named_fields`

    def rules(self) -> tuple[object, ...]:
        """Return the settings that affect parsing, for use in a memo's key."""
        for_teacher = self.context_field, self.teacher_only_system
        for_images = self.image_field, self.image_reader and self.image_reader.rules()
        general = self.names.named(), self.skip_bad_rows, self.ignored, self.earlier_rules, self.keeps_others
        return *general, *for_teacher, *for_images

    def parse(self, number: int, raw_row: RawRow) -> Row:
        """Parse one row. A broken one raises InputError, or with `skip_bad_rows` becomes a `Skipped` row."""
        state = RowState(self.ignored, self.context_field and self.context_field.lower(), self.earlier_rules)
        state.image_reader, state.image_field = self.image_reader, self.image_field and self.image_field.lower()
        state.image_log = self.image_log or state.image_log
        try:
            if isinstance(raw_row, BadRowError):
                raise raw_row
            if isinstance(raw_row, RowWithUnnamedCells):
                state.unread.add(UNNAMED_COLUMN)
            kept = raw_row
            if self.ignored:
                kept = {key: value for key, value in raw_row.items() if key.lower() not in self.ignored}
                for path in filter(is_path, self.ignored):
                    kept = without(place) if (place := find(Place(kept), path)) else kept
            context, others = "", kept
            if self.context_field:
                context, others = _take_context(kept, self.context_field, self.names.field_paths, state)
            carried = carried_names(raw_row)
            if carried:
                others = {key: value for key, value in others.items() if key not in carried}
            content = read_content(others, self.names, cells_are_text=self.cells_are_text, state=state)
            if carried is not None:
                content = with_own_split(content, others, state)
            self._note_fields(raw_row)
            for image in images_of(content) if state.images else ():
                state.image_log.add(image.key)
            unread = state.unread_of(others, self._named_fields)
            row = Row(self.source, number, tuple(raw_row), content, self.file, context, unread)
            if unread and self.image_log and self.image_reader and isinstance(content, Chat):
                images = (name for name in unread if self.image_reader.finds_image(others.get(name)))
                self.image_log.unread = self.image_log.unread or next(images, "")
            if isinstance(origin := raw_row.get("origin"), str) and "finish_reason" in raw_row:
                row = replace(row, origin=origin)
            if self.keeps_others:
                row = replace(row, others=fields_to_carry(raw_row, carried or (), state))
            return _system_to_teacher(row, raw_row) if self.teacher_only_system else row
        except (BadRowError, RecursionError) as error:
            problem = f"{self.location}:{number}: {error if isinstance(error, BadRowError) else too_deep_error()}."
            if self.cells_are_text and isinstance(error, MissingFieldError):
                problem += " The first line must name the columns, with no title above it."
        finally:
            self.revised |= state.revised
        if not self.skip_bad_rows:
            raise InputError(problem, "To skip and count such rows, set data.skip_bad_rows.")
        if self.warnings_left:
            self.warnings_left -= 1
            log.warning(
                "Skipping %s%s", problem, "" if self.warnings_left else " Further bad rows will only be counted."
            )
        return Row(self.source, number, (), Skipped("bad_row"), self.file)

    def check_named_fields(self) -> None:
        """Raise InputError if the reply's, the context's, the images' or a prompt's field occurs in no row so far.

        A single row may lack these fields, so a misspelt name can be detected only over the whole file. A file with
        just one field may hold bare prompts, and so needs no reply field.
        """
        seen = {name.strip().casefold() for name in self.seen_fields}
        named = [
            ("reply_field", (len(seen) > 1 or is_path(self.names.reply_field or "")) and self.names.reply_field),
            ("teacher_context_field", self.context_field),
            ("image_field", "origin" not in seen and self.image_field),
        ]
        if len(self.names.prompt_fields) > 1 and str(self.names.prompt_field).strip().casefold() not in seen:
            named += [("prompt_field", name) for name in self.names.prompt_fields]
        for key, name in named:
            if name and seen and name.casefold() not in seen:
                raise InputError(
                    f"{self.location}: no row has the field {name!r}; fields found: {list_fields(self.seen_fields)}. "
                    f"Correct data.{key}."
                )

    @property
    def follows_paths(self) -> bool:
        return any(map(is_path, self._named_fields))

    @cached_property
    def _named_fields(self) -> list[str]:
        return [*self.names.field_paths, *filter(None, [self.context_field, self.image_field])]

    def _note_fields(self, raw_row: dict[str, Any]) -> None:
        """Remember a row's field names. To bound memory, only the named ones are added past _MAX_SEEN_FIELDS."""
        if named := self._named_fields:
            is_full = len(self.seen_fields) >= _MAX_SEEN_FIELDS
            self.seen_fields.update(dict.fromkeys(raw_row.keys() & named if is_full else raw_row))
            for path in filter(is_path, named):
                if path not in self.seen_fields:
                    row = Place(raw_row)
                    found = [path] if find(row, path) else [] if is_full else names_along(row, path)
                    self.seen_fields.update(dict.fromkeys(found))


def _system_to_teacher(row: Row, raw_row: dict[str, Any]) -> Row:
    """Move the system messages that start a chat to `teacher_system`. A line from `sample` has them there already."""
    chat = row.content.original if isinstance(row.content, Tokens) else row.content
    leading = list(takewhile(lambda message: message.is_system, chat.messages)) if isinstance(chat, Chat) else []
    if not leading:
        moved = raw_row.get(TEACHER_SYSTEM) if "origin" in raw_row else None
        return replace(row, teacher_system=moved) if isinstance(moved, str) else row
    if not isinstance(row.content, Chat):
        raise BadRowError("its `input_ids` hold its system message. Run `sample` with data.teacher_only_system too")
    rest = row.content.messages[len(leading) :]
    content = replace(row.content, messages=rest) if rest else Skipped("blank_content")
    return replace(row, content=content, teacher_system="\n\n".join(message.content for message in leading))


def _take_context(raw_row: dict[str, Any], name: str, named: list[str], state: RowState) -> tuple[str, dict[str, Any]]:
    """Return a row's teacher context, and the row without that field if the student would otherwise see it.

    `name` is the context's field or path. `named` holds the other paths in the settings.
    """
    place = find(Place(raw_row), name)
    value = place and place.value
    state.used.add(name.lower())
    if place and len(place.steps) > 1:
        others = [found.steps for path in named if (found := find(Place(raw_row), path))]
        if place.steps in others or any(map(_is_reply, (*place.parents, value))):
            state.paths.add(place.steps)
        else:
            raw_row = without(_emptied_by(place, others))
    if isinstance(value, int | float):  # an answer is often a number, and pandas writes a missing value as NaN
        value = None if value != value else json.dumps(value)
    if isinstance(value, list) and all(isinstance(part, str) for part in value):  # such as passages or steps
        value = "\n\n".join(value)
    if name.lower() in ("system", "input"):
        raw_row = {key: each for key, each in raw_row.items() if key.lower() != name.lower()}
    refuse_images_in(text := read_text(value, name, state), name, state)
    return text, raw_row


def _is_reply(value: object) -> bool:
    return any(str(Place(value).get(key)).lower() in _REPLIERS for key in _SPEAKER_KEYS)


def _emptied_by(place: Place, others: list[Steps]) -> Place:
    """Return the outermost container that holds nothing but this value, such as its content part or message.

    The result is never an item of a list that a path in `others` indexes, because removing it would shift the later
    items.
    """
    while len(place.steps) > 1:
        holder, step = place.parent, place.steps[-1]
        keys = holder.value if isinstance(holder.value, dict) else range(len(holder.value))
        if any(key != step and str(key).lower() not in _LABEL_KEYS and is_filled(holder.value[key]) for key in keys):
            break
        if isinstance(holder.steps[-1], int) and any(
            each[: len(holder.steps) - 1] == holder.steps[:-1] for each in others
        ):
            break
        place = holder
    return place
