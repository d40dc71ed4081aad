"""The record of the models and data that a model derives from. Each command that saves a model extends the record.

The record is meant to be shared, so it contains no local paths.
"""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

FILE = "lineage.json"
NO_LICENCE = "none stated"
Role = Literal["teacher", "teacher's base", "student", "architecture", "draft"]


class Ancestor(BaseModel):
    """A model that another descends from, with the licence that its own card states."""

    model_config = ConfigDict(frozen=True)

    role: Role = "student"
    name: str  # a Hub id, or a local model's name without its folders
    is_on_hub: bool = False
    revision: str | None = None
    licence: str | None = None  # None if its card has not been read


class Lineage(BaseModel):
    """The models and the data behind a model. Its base models are listed in order, starting with the original."""

    model_config = ConfigDict(frozen=True)

    models: tuple[Ancestor, ...] = ()
    sources: tuple[str, ...] = ()
    history: tuple[str, ...] = ()  # what cachepipe has done to the weights, such as "pruned"
    # 16 hex digits that a student keeps through training and export, so that it recognises the replies that it sampled.
    student_id: str | None = None

    def __add__(self, other: "Lineage") -> "Lineage":
        return Lineage(
            models=tuple(dict.fromkeys(self.models + other.models)),
            sources=tuple(dict.fromkeys(self.sources + other.sources)),
            history=self.history + other.history,
            student_id=self.student_id or other.student_id,
        )

    @property
    def bases(self) -> list[Ancestor]:
        """The models from which this model inherits weights."""
        return [model for model in self.models if model.role == "student"]

    @property
    def hub_base(self) -> str | None:
        """The Hub id of the most recent base model that is on the Hub, or None."""
        return next((model.name for model in reversed(self.bases) if model.is_on_hub), None)

    def as_role(self, role: Role) -> "Lineage":
        """Return this lineage as part of the lineage of another model, for which this model plays `role`.

        With the role "architecture", this model's teachers and data are omitted, since no weights are inherited.
        """
        earlier: Role = "teacher's base" if role == "teacher" else role
        bases = [base.model_copy(update={"role": earlier}) for base in self.bases[:-1]]
        bases += [base.model_copy(update={"role": role}) for base in self.bases[-1:]]
        if role == "architecture":
            return Lineage(models=tuple(bases))
        return Lineage(models=(*(each for each in self.models if each.role != "student"), *bases), sources=self.sources)

    def after(self, step: str, teachers: Iterable["Lineage"], sources: Iterable[str]) -> "Lineage":
        """Return the lineage after a `step`, such as "pruned", in which the model used these teachers and data.

        Any step other than training makes a new student.
        """
        before = self if step == "trained" else self.model_copy(update={"student_id": None})
        own = Lineage(sources=tuple(map(short_name, sources)), history=(step,))
        return sum((teacher.as_role("teacher") for teacher in teachers), before) + own

    def write(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def of_one(cls, name: str, revision: str | None) -> Self:
        """Return the lineage of a model known only by name. A model without a revision is assumed to be local."""
        shown = name if revision else PurePosixPath(name).name
        return cls(models=(Ancestor(name=shown, is_on_hub=bool(revision), revision=revision),))


def short_name(source: str, fingerprint: str | None = None) -> str:
    """Return the name of a data source without its local folders, which are uninformative and may be private.

    A relative path can look like a Hub id. `fingerprint` tells them apart: only a Hub dataset's contains "@".
    """
    path = PurePosixPath(source)
    if "://" in source and "file://" not in source:
        return source
    if fingerprint is not None:
        return source if "@" in fingerprint else path.name
    is_local = len(path.parts) > 2 or source.startswith(("/", "~", ".")) or path.suffix or Path(source).exists()
    return path.name if is_local else source
