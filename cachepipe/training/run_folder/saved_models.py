"""A run's `best/` and `final/`. Each is written in a temporary folder, checked, and then renamed."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cachepipe.core.documents import Tokenized
from cachepipe.errors import InputError
from cachepipe.models.lazy import releasing_memory
from cachepipe.models.saving import BadExportError
from cachepipe.runtime.durable import publish_folder, replace_text, sync, writing_folder
from cachepipe.runtime.output import model_damage
from cachepipe.training.distributed import DistContext
from cachepipe.training.objective import Objective
from cachepipe.training.parallel import reshard, with_whole_tensors
from cachepipe.training.run_folder.folder import read_run, set_aside

log = logging.getLogger(__name__)
BEST = "best.json"
_PROBE = "probe.json"
PROBE_TOKENS = 64


def read_best(run: Path) -> dict[str, Any] | None:
    """Return the step, metric and score of a run's best model so far, or None if it has none."""
    path = run / "best" / BEST
    return json.loads(path.read_bytes()) if path.exists() else None


def read_probe(run: Path) -> Tensor | None:
    """Return the token ids of the probe, the document on which a run's exports are checked."""
    path = run / _PROBE
    return torch.tensor(json.loads(path.read_bytes())["input_ids"]) if path.exists() else None


class Exports:
    """Saves a run's models. Every rank calls these methods, except `tidy` and `rewind`, and rank 0 writes the files."""

    def __init__(self, folder: Path, objective: Objective, dist: DistContext) -> None:
        self._folder, self._objective, self._dist = folder, objective, dist
        self._best, self._final, self._tmp = folder / "best", folder / "final", folder / "exporting"

    def best(self) -> dict[str, Any] | None:
        return self._dist.on_main(partial(read_best, self._folder))

    def tidy(self, probe: Callable[[], Tokenized], *, from_scratch: bool) -> None:
        """Remove what a killed run has left behind, and store the start of the `probe` document if there is none.

        A run that starts `from_scratch` may have new settings, so its earlier best model is removed or set aside. A
        finished run that is being extended keeps a copy of its `final/`.
        """
        for path in (self._tmp, self._folder / "exporting-replaced"):
            shutil.rmtree(path, ignore_errors=True)
        self._keep_final()
        if from_scratch and (best := read_best(self._folder)) and best["step"]:
            moved = set_aside(self._best.resolve(), self._folder)
            log.warning("There is no checkpoint, so the run starts again. Its best model so far is now %s.", moved)
        if from_scratch and self._best.is_symlink():
            self._best.unlink()
        elif from_scratch:
            shutil.rmtree(self._best, ignore_errors=True)
        if from_scratch or self._best.exists():
            self._remove_unlinked()
        if from_scratch or read_probe(self._folder) is None:
            document = probe()
            record = {"source": document.source, "input_ids": document.text_ids[:PROBE_TOKENS].tolist()}
            replace_text(self._folder / _PROBE, json.dumps(record) + "\n")

    def rewind(self, step: int) -> None:
        """Set aside the best model if it is from after `step`, since the run now repeats those steps differently."""
        if (best := read_best(self._folder)) and best["step"] > step:
            log.info("The shorter run's best model is moved to %s.", set_aside(self._best.resolve(), self._folder))
            self._best.unlink(missing_ok=True)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Return the probe's token ids, and the model's current outputs on them."""
        input_ids = self._dist.on_main(partial(read_probe, self._folder))
        assert input_ids is not None
        outputs = self._objective.outputs(input_ids)
        reshard(self._objective)
        return input_ids, outputs

    def rehearse(self) -> None:
        """Check before training that the model can be exported, unless writing `best/` has already shown that."""
        if not self.best():
            self._export(partial(shutil.rmtree, self._tmp), step=0)

    def save_best(self, record: dict[str, Any]) -> None:
        self._export(partial(self._publish_best, record), step=record["step"])

    def save_final(self, step: int) -> None:
        """Write `final/`. If the best model is that of this step, the two share their files."""
        best, publish = self.best(), partial(publish_folder, self._tmp, self._final)
        if best and best["step"] == step and self._dist.on_main(self._link_best):
            self._dist.on_main(publish)
        else:
            self._export(publish, step=step)

    @releasing_memory()
    def _export(self, publish: Callable[[], None], *, step: int) -> None:
        """Write the model in the temporary folder, check it, and then call `publish`."""
        input_ids, outputs = self.outputs()
        exporter, tolerance = self._objective.exporter(), self._objective.export_tolerance()

        def write(weights: dict[str, Tensor]) -> None:
            try:
                with writing_folder(self._tmp):
                    exporter.write(weights, self._tmp)
                    exporter.check(self._tmp, input_ids, outputs, tolerance)
                    publish()
            except BadExportError as error:
                if step:
                    raise BadExportError(f"The model of step {step} was not published: {error}.") from None
                raise InputError(
                    f"With these settings the model could not be exported, so it is not trained: {error}. "
                    "Choose other settings or another model."
                ) from None

        with_whole_tensors(dict(self._objective.model.state_dict()), write, self._dist)

    def _keep_final(self) -> None:
        """Copy `final/` into `set-aside/`, unless it is there already. The copy appears whole or not at all."""
        kept = self._folder.glob("set-aside/final*")
        if not self._final.is_dir() or _stamps(self._final) in map(_stamps, kept):
            return
        result = read_run(self._folder).result
        with writing_folder(self._tmp):
            copy = self._tmp / (f"final-{result['steps']:08d}" if result else "final")
            shutil.copytree(self._final, self._tmp / "copy", copy_function=_link_or_copy)
            publish_folder(self._tmp / "copy", copy)
            moved = set_aside(copy, self._folder)
            sync(moved.parent)
            self._tmp.rmdir()
        log.info("final/ will be replaced when the run ends. The model that it holds now is kept as %s.", moved)

    def _link_best(self) -> bool:
        if model_damage(self._best):
            return False
        try:
            shutil.rmtree(self._tmp, ignore_errors=True)
            shutil.copytree(self._best, self._tmp, copy_function=os.link, ignore=shutil.ignore_patterns(BEST))
        except OSError:  # a file system without hard links
            return False
        return True

    def _publish_best(self, record: dict[str, Any]) -> None:
        """Publish the export, and point `best` at it. The link moves atomically, so a best model always exists."""
        (self._tmp / BEST).write_text(json.dumps(record) + "\n")
        target = self._folder / f"best-{record['step']:08d}"
        if target.exists():
            target = target.with_name(f"{target.name}-again")
        publish_folder(self._tmp, target)
        link = self._folder / "best-link"
        link.unlink(missing_ok=True)
        link.symlink_to(target.name)
        if self._best.is_dir() and not self._best.is_symlink():  # the run was copied by a tool that follows links
            shutil.rmtree(self._best)
        link.replace(self._best)
        sync(self._folder)
        self._remove_unlinked()

    def _remove_unlinked(self) -> None:
        """Remove the models that `best` no longer points at."""
        (self._folder / "best-link").unlink(missing_ok=True)
        for path in self._folder.iterdir():
            if re.fullmatch(r"best-[0-9]{8}(-again)?", path.name) and path != self._best.resolve():
                shutil.rmtree(path)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target)


def _stamps(model: Path) -> set[tuple[str, int, int]]:
    """Return the name, size and modification time of each weight file. A copy of the model has the same."""
    return {(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model.glob("*.safetensors")}
