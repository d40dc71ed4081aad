"""What every section of a recipe shares."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    """A table of the recipe. A field's docstring is its entry in the settings page."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def changed(self) -> list[str]:
        """The names of the settings that differ from their defaults."""
        return [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]

    def refuse_changed(self, *names: str, because: str) -> None:
        """For validators: a setting that would be ignored is an error."""
        for name in names:
            if name in self.changed():
                raise ValueError(f"{name} has no effect {because}; leave one of them out")


def _listed(value: object) -> object:
    if isinstance(value, str):
        if not value.strip(", "):
            raise ValueError("it is empty; list the items with commas, or leave it out")
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def _numbers(value: object) -> object:
    items = _listed(value)
    if isinstance(items, list) and any(isinstance(item, str) and not item.isdecimal() for item in items):
        raise ValueError(f"list whole numbers from 0 with commas, such as 0,2,4, and not {value!r}")
    return items


# Lists that may also be typed as "0,2,4".
Names = Annotated[list[str], BeforeValidator(_listed)]
Numbers = Annotated[list[int], BeforeValidator(_numbers)]
