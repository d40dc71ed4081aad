"""Look up the fields of one raw row, and track which were read, so that users can be warned about the rest."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachepipe.core.images import Image
from cachepipe.data.reading.image_files import ImageLog, ImageReader
from cachepipe.data.reading.paths import Place, Steps, find, names_along, unread_names
from cachepipe.data.reading.raw_rows import MissingFieldError, lowercase_keys
from cachepipe.data.rows import is_filled, list_fields


@dataclass
class RowState:
    """The settings for reading one row, and a record of which fields have been read."""

    ignored: Collection[str] = ()  # `data.ignore_fields`, in lower case
    context_field: str | None = None  # in lower case
    earlier_rules: bool = False  # see `revises`
    used: set[str] = field(default_factory=set)  # the fields read, including those in `moved`, in lower case
    moved: dict[str, Place] = field(default_factory=dict)  # nested values that are treated as top-level fields
    paths: set[Steps] = field(default_factory=set)  # other nested values that were read
    revised: bool = False
    unread: set[str] = field(default_factory=set)  # nested keys, such as "messages[].value"
    image_reader: ImageReader | None = None  # without one, an image is an error
    image_field: str | None = None  # in lower case
    image_log: ImageLog = field(default_factory=ImageLog)
    images: dict[str, Image] = field(default_factory=dict)  # those that were read, by key

    def revises(self) -> bool:
        """Whether to apply a rule that was added later, and that changes how this row is read.

        Returns False when resuming work that began without the rule. Either way, the row is marked as `revised`.
        """
        self.revised = True
        return not self.earlier_rules

    def take(self, fields: Mapping[str, Any], name: str) -> Any:
        """Return a field's value, or None, and count the field as read."""
        self.used.add(name)
        return fields.get(name)

    def note_unread(self, fields: Mapping[str, Any], used: Collection[str | None], within: str) -> None:
        """Record the non-empty keys of a nested object as unread, except those in `used`."""
        self.unread.update(within + key for key, value in fields.items() if key not in used and is_filled(value))

    def lowercase(self, item: Mapping[str, Any], within: str) -> dict[str, Any]:
        """Return a nested object with its keys in lower case. Values lost to a name collision count as unread."""
        fields = lowercase_keys(item)
        if len(fields) < len(item):
            self.note_unread({key: value for key, value in item.items() if value != fields[key.lower()]}, (), within)
        return fields

    def unread_of(self, raw_row: Mapping[str, Any], exact_names: Collection[str]) -> tuple[str, ...]:
        """Return the names of the row's non-empty fields and nested keys that were not read.

        When fields differ only in letter case, only one is read: the one in `exact_names`, if any.
        """
        if not (self.unread or self.moved) and self.used.issuperset(raw_row):
            return ()
        fields = lowercase_keys(raw_row)
        if len(fields) < len(raw_row):
            fields |= {name.lower(): raw_row[name] for name in exact_names if raw_row.get(name) is not None}
        used = self.used - self.moved.keys()
        paths = [*self.paths, *(place.steps for name, place in self.moved.items() if name in self.used)]
        own = (
            name
            for key, value in raw_row.items()
            if key.lower() not in used or value is not fields[key.lower()]
            for name in unread_names(value, key, [steps[1:] for steps in paths if steps[0] == key])
        )
        return (*dict.fromkeys(own), *sorted(self.unread))


class RowFields:
    """The fields of one raw row, in any letter case, and with chosen nested values promoted to the top level.

    `values` maps lower-case names to values. `named` holds the field names and paths in the settings.
    """

    def __init__(self, raw_row: Mapping[str, Any], named: list[str], state: RowState) -> None:
        self.row, self.values, self.state = Place(raw_row), lowercase_keys(raw_row), state
        self._named = {name.lower(): find(self.row, name) for name in named}
        for name, place in self._named.items():
            if place and len(place.steps) > 1:
                self.values[name], state.moved[name] = place.value, place

    def place(self, name: str) -> Place | None:
        """Return where a field is. The exact name wins, so users can choose between two that differ in case."""
        return self.state.moved.get(name.lower()) or self.row.child(name)

    def take(self, name: str) -> Any:
        """Return a field's value, or None, and count the field as read."""
        self.state.used.add(name.lower())
        exact = None if name.lower() in self.state.moved else self.row.value.get(name)
        return self.values.get(name.lower()) if exact is None else exact

    def require(self, name: str) -> Any:
        """Like `take`, but raises MissingFieldError if the row has no such field."""
        if name.lower() not in self.values:
            found = list_fields([*names_along(self.row, name), *self.row.value])
            raise MissingFieldError(f"no field {name!r}; fields found: {found}. Correct the name or the row")
        return self.take(name)

    def is_available(self, name: str) -> bool:
        """Whether a field is non-empty, has not been read yet, and is not the teacher's context."""
        state = self.state
        is_free = name in self.values and name != state.context_field and name not in state.used
        return is_free and is_filled(self.values[name])

    def move(self, place: Place, name: str) -> None:
        """Treat a nested value as the top-level field `name`, unless a setting refers to either."""
        taken = (each.steps for each in self._named.values() if each)
        if not (place.value is None or name in self._named or place.steps in self.state.paths or place.steps in taken):
            self.values[name], self.state.moved[name] = place.value, place

    def adopt(self, holder: Place | None) -> None:
        """Treat the keys of a nested object as top-level fields."""
        if holder and holder.steps and isinstance(holder.value, dict):
            for key in holder.value:
                self.move(holder.at(key), str(key).lower())
