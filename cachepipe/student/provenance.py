"""A run's `provenance/`: where its student and data came from, and the tokenizer that its exports carry.

With it, `cachepipe export` needs neither the caches nor the teacher.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from cachepipe.cache.format.records import Identity, Record, dump_record, load_record
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.sharing import local_teacher
from cachepipe.core.lineage import Lineage, short_name
from cachepipe.models.cards import lineage_of, named_lineage, stated_lineage
from cachepipe.models.devices import DTYPE_NAMES, compute_dtype
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.saving import published_dtype, save_tokenizer_files
from cachepipe.runtime.durable import publish_folder, writing_folder
from cachepipe.student.build import StudentSpec

FOLDER, FILE = "provenance", "provenance.json"


class ModelName(Record):
    """A model on the Hub at a revision, or a local model, whose revision is None."""

    name: str
    revision: str | None
    lineage: Lineage | None = None  # if it was recorded

    def known_lineage(self, *, is_teacher: bool = True) -> Lineage:
        return self.lineage or named_lineage(self.name, self.revision, is_teacher=is_teacher)


class Origins(Record):
    """The teachers and the sources of data that a student learns from."""

    teachers: list[ModelName]
    sources: list[str]
    had_context: bool = False  # whether a teacher saw text that the student does not

    @classmethod
    def of(cls, caches: Sequence[Identity]) -> "Origins":
        teachers = (ModelName.model_validate(dict(each.teacher)) for each in caches if each.teacher)
        sources = (short_name(source.name, source.fingerprint) for each in caches for source in each.sources)
        return cls(teachers=list(dict.fromkeys(teachers)), sources=list(dict.fromkeys(sources)))

    @classmethod
    def of_caches(cls, ledgers: Sequence[Ledger]) -> "Origins":
        """Like `of`, but a local teacher is named by its full path if that is known, so that its card can be read."""
        own = cls.of([each.plan.identity.model_copy(update={"teacher": local_teacher(each.plan)}) for each in ledgers])
        return own.model_copy(update={"had_context": any(map(_had_context, ledgers))})

    def taught(self, student: Lineage, step: str = "trained") -> Lineage:
        """Return the lineage of a student once it has learned from these teachers and sources."""
        return student.after(step, (teacher.known_lineage() for teacher in self.teachers), self.sources)


class Provenance(Record):
    student: ModelName  # a local one has its whole path, since a checkpoint needs its files
    published_dtype: Literal["fp32", "bf16", "fp16"]
    compute_dtype: str  # in which a LoRA student's fixed weights were kept
    turn_end_ids: list[int]
    lineage: Lineage | None = None  # of the trained model
    learned_context: bool = False
    origins: Origins = Origins(teachers=[], sources=[])  # only in a record without a lineage

    def known_lineage(self) -> Lineage:
        return self.lineage or self.origins.taught(self.student.known_lineage(is_teacher=False))


def with_lineage(spec: StudentSpec, origins: Origins, student_id: str | None = None) -> StudentSpec:
    """Give the student the lineage that its saved models will have."""
    before = lineage_of(spec.source)
    lineage = origins.taught(before.as_role("architecture") if spec.settings.random_init else before)
    return replace(
        spec, lineage=lineage.model_copy(update={"student_id": student_id}), learns_context=origins.had_context
    )


def _had_context(ledger: Ledger) -> bool:
    """Return whether a teacher had extra context when it scored a cache's documents, or when it wrote their replies."""
    identity, altered = ledger.plan.identity, ledger.manifest.counts.altered if ledger.manifest else {}
    return identity.has_context or identity.context_dropped or "written_with_context" in altered


def trainer_lineage(model: Model, caches: Sequence[Ledger]) -> Lineage:
    """Return the lineage that a user's own model will have after training on these caches."""
    name = getattr(model, "name_or_path", "")
    return Origins.of_caches(caches).taught(stated_lineage(name) if name else Lineage())


def provenance_of(spec: StudentSpec, device: torch.device) -> Provenance:
    source = spec.source
    name = source.name if source.folder is None else str(Path(source.name).expanduser().resolve())
    return Provenance(
        student=ModelName(name=name, revision=source.revision),
        published_dtype=_published_dtype(source),
        compute_dtype=DTYPE_NAMES[compute_dtype(spec.settings.dtype, device)],
        turn_end_ids=list(spec.turn_end_ids),
        lineage=spec.lineage,
        learned_context=spec.learns_context,
    )


def write_provenance(spec: StudentSpec, run: Path, device: torch.device) -> None:
    with writing_folder(run / "exporting") as tmp:
        save_tokenizer_files(spec.tokenizer, tmp, spec.saved_processor)
        (tmp / FILE).write_bytes(dump_record(provenance_of(spec, device)))
        publish_folder(tmp, run / FOLDER)


def read_provenance(run: Path) -> Provenance | None:
    """Return a run's provenance, or None if an earlier release began the run and wrote none."""
    path = run / FOLDER / FILE
    return load_record(Provenance, path.read_bytes(), str(path)) if path.exists() else None


def _published_dtype(source: ModelSource) -> Literal["fp32", "bf16", "fp16"]:
    dtype = published_dtype(source)
    return "bf16" if dtype == torch.bfloat16 else "fp16" if dtype == torch.float16 else "fp32"
