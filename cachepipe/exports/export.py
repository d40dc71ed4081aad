"""`cachepipe export`: choose one of a run's models, convert it, check the result, and only then publish it."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from cachepipe.cache.format.records import json_checksum
from cachepipe.config.models import QUANTIZATION, ExportSettings
from cachepipe.config.recipe import Recipe, required
from cachepipe.errors import CachepipeError, InputError
from cachepipe.exports.card import model_card
from cachepipe.exports.formats import FORMATS, Conversion, ExportFormat
from cachepipe.exports.trained import Run, open_run, trained_model
from cachepipe.models.cards import with_licences
from cachepipe.models.saving import BadExportError
from cachepipe.results.models import ExportResult
from cachepipe.runtime.local_output import StagedOutput, local_out, write_record
from cachepipe.runtime.output import Change, Earlier, Identity, model_damage
from cachepipe.student.build import student_source
from cachepipe.training.run_folder.folder import RUN

log = logging.getLogger(__name__)
_LARGE_KL = 0.1
_HALF = ("bf16", "fp16")
_ADVICE = {
    "bf16": "Rounding can undo a short run's small updates: try --dtype fp16 or fp32.",
    "fp16": "Some models overflow in fp16: try --dtype bf16 or fp32.",
}


class ExportOutput(StagedOutput[ExportResult]):
    """A folder with the model, `README.md` and `export.json`, or a single file with `NAME.md` and `NAME.json`."""

    noun = "an export"
    work_suffix = "exporting"

    def __init__(self, path: Path, format_: ExportFormat) -> None:
        self._suffix = format_.suffix
        self._files: list[str] = []  # in the model's folder, as its record lists them
        if path.suffix.lower() == format_.suffix:
            self.model, self.card = path, path.with_name(f"{path.name}.md")
            record_path = path.with_name(f"{path.name}.json")
            super().__init__(path, record_path, companions=[record_path, self.card])
        else:
            self.model = path / f"model{format_.suffix}" if format_.suffix else path
            self.card = path / "README.md"
            super().__init__(path, path / "export.json")

    def parse(self, record: Any) -> Earlier[ExportResult]:
        result = ExportResult(model=str(self.model), card=str(self.card), **record["result"])
        self._files = list(record.get("files", ()))
        return Earlier({"request": record["request"]}, result)

    def changes(self, earlier: Earlier[ExportResult], identity: Identity) -> list[Change]:
        text = "it is of another run, checkpoint, card, format or dtype, or the run has trained further since"
        return [Change(each.key, each.old, each.new, text) for each in super().changes(earlier, identity)]

    def damage(self, result: ExportResult) -> str | None:
        if not self._suffix:
            missing = (f"{name} is missing" for name in self._files if not (self.model / name).exists())
            return model_damage(self.model) or next(missing, None)
        is_whole = self.model.is_file() and self.model.stat().st_size == result.bytes
        return None if is_whole else f"{self.model.name} is missing or has another size"

    def stage_record(self, identity: Identity, result: ExportResult) -> None:
        files = [] if self._suffix else [path.name for path in self.staged(self.model).iterdir()]
        record = {"result": result.model_dump(exclude={"model", "card"}), "files": sorted({*files} - {self.card.name})}
        write_record(self.staged(self.record_path), {**identity, **record})


def export_run(name: str, recipe: Recipe) -> ExportResult:
    """Export the run in the folder `name`, as the recipe's `[export]` says."""
    settings, run = recipe.export, open_run(name, recipe)
    format_ = FORMATS[settings.resolved_format]
    path = local_out(required(settings.out, "--out", "export.out"), "path").resolve()
    if path.suffix.lower() == ".gguf" and format_.suffix != ".gguf":
        raise InputError(f"--out ends in .gguf, but --format is {settings.format}.", "Change one of them.")
    _refuse_runs_own_files(path, run)
    output = ExportOutput(path, format_)
    dtype = settings.dtype or format_.default_dtype(run.recipe.student, run.provenance.published_dtype)
    identity = {"request": _request(run, settings, dtype)}
    with output.locked():
        if result := output.finished(identity):
            return result
        _require_format(run, format_, settings)
        with output.staging() as scratch:
            result = _stage(run, settings, dtype, output, scratch)
            output.stage_record(identity, result)
    if result.kl > _LARGE_KL:
        advice = "Give a more precise --dtype" + (", or train with --quantize int4." if dtype == "q4_0" else ".")
        log.warning("Rounding to %s has moved the model by a KL of %.2g. %s", result.dtype, result.kl, advice)
    return result


def _refuse_runs_own_files(path: Path, run: Run) -> None:
    """An export may go inside its run's folder, but not into the folders that training replaces."""
    if run.path in path.parents:
        top = path.relative_to(run.path).parts[0]
        if top in ("final", "best", "checkpoints", "exporting", "provenance") or top.removeprefix("best-").isdigit():
            raise InputError(f"{run.path / top} is where the run keeps its own files.", "Choose another --out.")


def _request(run: Run, settings: ExportSettings, dtype: str) -> str:
    """Hash everything that decides an export: the settings, the run, and how far the run has trained."""
    models = [*run.path.glob("checkpoints/step-*"), *run.path.glob("best-*")]
    record = json.loads((run.path / RUN).read_bytes())  # as it is stored, so that a migration does not change the hash
    state = [record, sorted(path.name for path in models)]
    return json_checksum(
        [settings.checkpoint, settings.resolved_format, dtype, *state, *["baked"] * settings.baked_prompt]
    )


def _require_format(run: Run, format_: ExportFormat, settings: ExportSettings) -> None:
    """Refuse a format that cannot hold the run's student, before any weight is read."""
    if format_.holds_any_student:
        return
    student = run.recipe.student
    if saved := next(filter(Path.is_dir, (run.path / "final", run.path / "best")), None):
        # A saved model already has the blocks that the settings ask for.
        source, student = run.model_source(saved), student.unchanged(except_for=QUANTIZATION)
    else:
        source = student_source(student, run.recipe.storage).with_images(bool(run.processor))
    format_.require(student, source, run.tokenizer, settings.dtype, has_lora=bool(run.recipe.lora.rank))


def _stage(run: Run, settings: ExportSettings, dtype: str, output: ExportOutput, scratch: Path) -> ExportResult:
    """Write and check the model, and write its card, at the output's staged paths."""
    format_, path = FORMATS[settings.resolved_format], output.staged(output.model)
    lineage = with_licences(run.provenance.known_lineage())
    try:
        trained = trained_model(run, settings.checkpoint, scratch / "checkpoint")
        conversion = Conversion(run, trained.folder, lineage, output.path.stem)
        if settings.dtype or dtype not in _HALF or ((scheme := run.recipe.student.scheme) and scheme.needs_bf16):
            kl = format_.convert(conversion, dtype, path)
        else:
            dtype, kl = _convert_to_half_or_fp32(format_, conversion, dtype, path)
    except BadExportError as error:
        problem = f"Nothing was published, because the export failed its check: {error}."
        raise CachepipeError(problem, _ADVICE.get(settings.dtype or "", "")) from None
    result = ExportResult(
        model=str(output.model),
        card=str(output.card),
        format=format_.name,
        dtype=dtype,
        checkpoint=trained.checkpoint,
        step=trained.step,
        bytes=sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()),
        parameters=sum(each.numel() for each in run.model_source(trained.folder).meta_model.parameters()),
        kl=kl,
        checked_tokens=len(run.probe),
    )
    card = model_card(run, lineage, output.path.name, result, path, has_baked_prompt=settings.baked_prompt)
    output.staged(output.card).write_text(card, encoding="utf-8")
    return result


def _convert_to_half_or_fp32(
    format_: ExportFormat, conversion: Conversion, dtype: str, path: Path
) -> tuple[str, float]:
    """Write the model in a 16-bit `dtype` or, if that changes it too much, in fp32. Returns the dtype and the KL."""
    with suppress(BadExportError):
        if (kl := format_.convert(conversion, dtype, path)) <= _LARGE_KL:
            return dtype, kl
    log.info("Rounding to %s changes this model too much, so it is written in fp32.", dtype)
    if path.is_dir():
        shutil.rmtree(path)
    return "fp32", format_.convert(conversion, "fp32", path)
