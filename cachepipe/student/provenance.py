"""A run's `provenance/`: where its student and data came from, and the tokenizer that its exports carry.

With it, `cachepipe export` needs neither the caches nor the teacher.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from cachepipe.cache.records import Identity, Record, dump_record, load_record
from cachepipe.durable import publish_folder, writing_folder
from cachepipe.models.devices import DTYPE_NAMES, compute_dtype
from cachepipe.models.loading import ModelSource
from cachepipe.models.saving import published_dtype, save_tokenizer_files
from cachepipe.student.build import StudentSpec

FOLDER, FILE = "provenance", "provenance.json"


class ModelName(Record):
    """A model on the Hub at a revision, or a local one, which has none."""

    name: str
    revision: str | None


class Origins(Record):
    """The teachers and the sources of data that a student learns from."""

    teachers: list[ModelName]
    sources: list[str]

    @classmethod
    def of(cls, caches: Sequence[Identity]) -> "Origins":
        teachers = (
            ModelName(name=each.teacher.name, revision=each.teacher.revision) for each in caches if each.teacher
        )
        sources = (source.name for each in caches for source in each.sources)
        return cls(teachers=list(dict.fromkeys(teachers)), sources=list(dict.fromkeys(sources)))


class Provenance(Record):
    student: ModelName
    published_dtype: Literal["fp32", "bf16", "fp16"]
    compute_dtype: str  # in which a LoRA student's fixed weights were kept
    origins: Origins
    turn_end_ids: list[int]


def provenance_of(spec: StudentSpec, origins: Origins, device: torch.device) -> Provenance:
    source = spec.source
    name = source.name if source.folder is None else str(Path(source.name).expanduser().resolve())
    return Provenance(
        student=ModelName(name=name, revision=source.revision),
        published_dtype=_published_dtype(source),
        compute_dtype=DTYPE_NAMES[compute_dtype(spec.settings.dtype, device)],
        origins=origins,
        turn_end_ids=list(spec.turn_end_ids),
    )


def write_provenance(spec: StudentSpec, origins: Origins, run: Path, device: torch.device) -> None:
    with writing_folder(run / "exporting") as tmp:
        save_tokenizer_files(spec.tokenizer, tmp)
        (tmp / FILE).write_bytes(dump_record(provenance_of(spec, origins, device)))
        publish_folder(tmp, run / FOLDER)


def read_provenance(run: Path) -> Provenance | None:
    """Return a run's provenance, or None if an earlier release began the run and wrote none."""
    path = run / FOLDER / FILE
    return load_record(Provenance, path.read_bytes(), str(path)) if path.exists() else None


def _published_dtype(source: ModelSource) -> Literal["fp32", "bf16", "fp16"]:
    dtype = published_dtype(source)
    return "bf16" if dtype == torch.bfloat16 else "fp16" if dtype == torch.float16 else "fp32"
