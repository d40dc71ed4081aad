"""Check a `distill` job before any model loads, so that a mistake does not surface after hours of the teacher."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from cachepipe.config.models import PRUNED_SIZES
from cachepipe.config.recipe import Recipe, required
from cachepipe.core.documents import Tokenized
from cachepipe.data import Renderer, Row, choose_split, open_corpus, read_teacher_context, teacher_renderer
from cachepipe.errors import InputError
from cachepipe.exports.before_training import require_exportable
from cachepipe.models.introspection import position_limit
from cachepipe.models.loading import ModelSource, teacher_source
from cachepipe.models.processor import Processor
from cachepipe.models.vocabulary import id_range
from cachepipe.producers.teacher.base import TokensOnly
from cachepipe.producers.teacher.transformers_teacher import TransformersTeacher
from cachepipe.pruning.sizes import plan_cut, require_whole_groups
from cachepipe.results.distill import DistillPlan
from cachepipe.runtime.local_output import local_out, write_record
from cachepipe.runtime.output import local_paths
from cachepipe.runtime.processes import torchrun_launch
from cachepipe.sampling.constraints import read_rule
from cachepipe.student.answers.in_training import check_judging
from cachepipe.student.answers.overlap import prompt_key
from cachepipe.student.answers.prompts import field_of, prompts_from_data
from cachepipe.student.answers.replies import ReplyReader
from cachepipe.student.build import refuse_random_frozen_tower, require_plain_weights, student_source
from cachepipe.student.calibration import refuse_calibration_with_images
from cachepipe.student.loss_spec import refuse_loose_bounds, resolve_loss
from cachepipe.student.tokenizer import check_vocabulary

JUDGED_PROMPTS = 1000
_SAMPLED_ROWS, _MEASURED_ROWS = 512, 64


@dataclass(frozen=True)
class DistillJob:
    recipe: Recipe
    folder: Path
    plan: DistillPlan
    student_template: str | None  # the file of --chat-template, if the student gets that template
    test_rows: Sequence[Row] = ()  # the rows to judge, if --test also has rows of the train split among them

    @property
    def steps(self) -> list[str]:
        return self.plan.steps

    @property
    def record(self) -> Path:
        """The file that marks the folder, and keeps the result once there is one."""
        return self.folder / "distill.json"

    @property
    def has_context(self) -> bool:
        """Whether the teacher reads anything that the student does not."""
        return bool(read_teacher_context(self.recipe) or self.recipe.data.has_teacher_context)

    def settings(self, *wanted: str, without: Collection[str] = ()) -> dict[str, Any]:
        """Return the settings that the user gave in these tables or keys, and in `[storage]`."""
        tables = self.recipe.model_dump(mode="json", exclude_unset=True)
        given = {f"{table}.{name}": value for table, values in tables.items() for name, value in values.items()}
        return {
            key: value
            for key, value in given.items()
            if {key, key.partition(".")[0]} & {*wanted, "storage"} and key not in without
        }

    def start(self) -> None:
        """Mark the folder as this command's."""
        for leftover in self.folder.glob(f".{self.record.name}.*"):  # from a process that was killed as it wrote
            leftover.unlink()
        if not (self.folder / "model").exists():  # the page would describe a model that was deleted
            (self.folder / "report.html").unlink(missing_ok=True)
        if not self.record.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            write_record(self.record, {})


def plan_job(recipe: Recipe) -> DistillJob:
    """Check the folder, both models, the data and the settings of every step that can be checked without weights."""
    folder = local_out(required(recipe.distill.out, "--out", "distill.out"), "folder")
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else [folder.name] * folder.exists()
    if names and not any(name.lstrip(".").startswith("distill.json") for name in names):
        raise InputError(f"{folder} exists already.", "Choose a new folder for --out.")
    _check_settings(recipe)
    student = student_source(recipe.student, recipe.storage)
    prunes = any(getattr(recipe.prune, name) for name in PRUNED_SIZES)
    if prunes:
        plan_cut(student, recipe.prune)
        require_whole_groups(recipe.prune, recipe.student)
    require_plain_weights(student)
    require_exportable(recipe)
    has_files = recipe.teacher.model and not recipe.teacher.server
    teacher = teacher_source(recipe.teacher, recipe.storage) if has_files else None

    retokenizes = bool(teacher and not _has_same_tokens(student, teacher))
    tokenizer, reading = student.tokenizer(), recipe.data
    if retokenizes and tokenizer.chat_template:  # --chat-template is then the teacher's alone
        reading = reading.model_copy(update={"chat_template": None})
    elif teacher and not (retokenizes or tokenizer.chat_template):  # the student takes the teacher's template
        tokenizer = teacher.tokenizer()
    _check_loss(recipe, teacher, tokenizer)
    if recipe.distill.on_policy:
        _check_on_policy(recipe, has_logits=bool(teacher) and not retokenizes)

    corpus = open_corpus(recipe.data, recipe.storage, outputs=local_paths(folder), keeps_others=True)
    rows, (splitter, data) = corpus.sample(_SAMPLED_ROWS), choose_split(corpus, recipe.data, None)
    if corpus.has_images:
        _check_images(recipe, student, prunes=prunes, retokenizes=retokenizes)
    processor = Processor.of(student, tokenizer) if corpus.has_images else None
    reader = ReplyReader(tokenizer, Renderer(tokenizer, reading, processor))
    own = [each for each in map(reader.renderer.prompt, rows) if isinstance(each, Tokenized)]
    if not own:
        raise InputError("The data has no prompts. distill needs chats, or rows with a `prompt`.")
    limit = position_limit(student.meta_model)[0]
    if processor and limit and 2 * sum(len(each.input_ids) >= limit for each in own) > len(own):
        raise InputError(
            f"With their images, most prompts exceed the {limit:,} positions of {student.name}.",
            "Lower the resolution in student.processor_kwargs.",
        )
    views = map(_teacher_renderer(recipe, teacher, bool(processor)).prompt, rows[:_MEASURED_ROWS]) if teacher else ()
    of_teacher = [len(each.for_teacher.input_ids) for each in views if isinstance(each, Tokenized)]
    splits = {splitter(row.content) for row in rows}
    if "train" not in splits:
        raise InputError("Every row is held out, so there is nothing to train on.", "Lower --eval-fraction.")
    test_rows: Sequence[Row] = ()
    if recipe.answers.data:
        test_rows = _check_test(recipe, reader, own)
    elif "eval" not in splits and (not data.eval_fraction or len(rows) < _SAMPLED_ROWS):
        raise InputError("No prompt is held out to judge the student.", "Raise --eval-fraction, or give --test.")
    elif (gold := recipe.answers.gold_field) and all(field_of(row, gold) is None for row in rows):
        raise InputError(f"No row has the gold field {gold!r}.", "Correct --gold-field.")

    steps = {
        "sample": not recipe.distill.keep_replies,
        "sample --test": bool(recipe.answers.data and recipe.teacher.model),
        "cache": True,
        "retokenize": retokenizes,
        "prune": prunes,
        "train": True,
        **{f"on-policy {number}": True for number in range(1, recipe.distill.on_policy + 1)},
        **dict.fromkeys(("export", "eval"), True),
        # transformers would only imitate a quantised student's kernels, and `bench` takes no images.
        "bench": recipe.distill.timing and not (recipe.student.quantize or processor),
    }
    plan = DistillPlan(
        dry_run=True,
        steps=[name for name, runs in steps.items() if runs],
        rows=corpus.rows,
        eval_fraction=data.eval_fraction,
        learned_from="logits" if teacher else "text",
        prompt_tokens=fmean(len(each.input_ids) for each in own),
        teacher_prompt_tokens=fmean(of_teacher) if of_teacher else None,
        teacher_parameters=teacher.meta_model.num_parameters() if teacher else None,
        student_parameters=student.meta_model.num_parameters(),
    )
    return DistillJob(recipe, folder, plan, reading.chat_template, test_rows)


def _teacher_renderer(recipe: Recipe, teacher: ModelSource, has_images: bool) -> Renderer:
    tokenizer = teacher.tokenizer()
    return teacher_renderer(recipe, tokenizer, None, processor=Processor.of(teacher, tokenizer) if has_images else None)


def _check_images(recipe: Recipe, student: ModelSource, *, prunes: bool, retokenizes: bool) -> None:
    """Refuse the steps that take no images."""
    _ = student.with_images(True).meta_model
    refuse_calibration_with_images(recipe.student)
    refuse_random_frozen_tower(recipe.student)
    if prunes:
        raise InputError("The data has images, which `prune` does not support.", "Set student.keep_layers.")
    if retokenizes:
        raise InputError(
            "With images, the teacher's logits need a student that has its tokenizer.",
            "For its replies alone, run `sample`, and give the file to `distill --keep-replies`, with "
            "--set data.shape=messages and without --teacher.",
        )


def _check_settings(recipe: Recipe) -> None:
    if torchrun_launch():
        raise InputError("distill starts its own workers. Run it without torchrun, or run its steps yourself.")
    if recipe.export.resolved_format == "gguf":
        raise InputError("distill cannot judge a GGUF file.", "Leave out export.format, and export OUT/run afterwards.")
    if recipe.teachers:
        raise InputError("distill takes one teacher.", "For [[teachers]], run `cache` and `train`, or `rounds`.")
    required(recipe.data.sources, "--data", "data.sources")
    check_judging(recipe, has_teacher=True)
    read_rule(recipe.sample)
    if recipe.cache.exact and (recipe.sample.choices or recipe.sample.json_schema):
        raise InputError("Exact targets cannot hold --choices or --json-schema.", "Leave out cache.exact.")
    context = read_teacher_context(recipe)
    if not recipe.distill.keep_replies:
        required(recipe.teacher.model, "--teacher", "teacher.model")
        if "learn" in recipe.data.changed():
            raise InputError("Only the teacher's new reply is learned.", "Leave out --learn, or add --keep-replies.")
        return
    if changed := recipe.sample.changed():
        raise InputError(f"sample.{changed[0]} has no effect with --keep-replies. Leave one of them out.")
    if recipe.teacher.server or (context and not recipe.teacher.model):
        raise InputError("With --keep-replies, only a --teacher on this machine can score the replies or read context.")
    if recipe.answers.gold_field and not recipe.answers.data:
        raise InputError("With --keep-replies, --gold-field needs --test, a file of prompts with that field.")


def _check_loss(recipe: Recipe, teacher: ModelSource | None, tokenizer: Any) -> None:
    """Refuse a loss that the cache's targets will not allow."""
    writer = TransformersTeacher(teacher, recipe.teacher) if teacher else TokensOnly()
    own = teacher.tokenizer() if teacher else tokenizer
    identities = [writer.identity(own, recipe.cache, torch.device("cpu"), recipe.cache.codec or "sparse/2")]
    refuse_loose_bounds(identities, ["The cache"], recipe.loss)
    resolve_loss(identities, ["The cache"], recipe.loss)


def _check_on_policy(recipe: Recipe, *, has_logits: bool) -> None:
    needs = {
        "a --teacher on this machine, with the student's tokenizer": not has_logits,
        "a teacher without --choices or --json-schema": recipe.sample.choices or recipe.sample.json_schema,
        'the teacher\'s template, and not student.chat_template = "own"': recipe.student.chat_template == "own",
        "a student without --quantize": recipe.student.quantize,
        "--test, if there is --keep-replies": recipe.distill.keep_replies and not recipe.answers.data,
        "exact targets, or the default ones": recipe.cache.tail == "bucket" or recipe.cache.codec == "sparse/1",
    }
    if need := next(filter(needs.get, needs), None):
        raise InputError(f"--on-policy needs {need}.")


def _check_test(recipe: Recipe, reader: ReplyReader, training: list[Tokenized]) -> list[Row]:
    """Refuse a --test file that cannot judge the student, or that would leave little to train on.

    Returns the rows to judge if the file has rows of the train split among them, and otherwise no rows.
    """
    settings, most = recipe.answers, recipe.answers.prompts or JUDGED_PROMPTS
    judged = prompts_from_data(recipe, reader, "eval", most)
    prompts, (inputs,) = judged.rendered([(reader.renderer, None)])
    if not (
        recipe.teacher.model or settings.gold_field or settings.scorer or any(each.teacher for each in prompts.items)
    ):
        raise InputError("The prompts of --test have no replies to compare with.", "Give --gold-field or --scorer.")
    tested = {prompt_key(reader.tokenizer, each) for each in inputs}
    if 2 * sum(prompt_key(reader.tokenizer, each) in tested for each in training) > len(training):
        raise InputError("Most prompts of --data are in --test too, and would not be learned.", "Give another --test.")
    return [each.row for each in judged.items] if judged.other_split else []


def _has_same_tokens(student: ModelSource, teacher: ModelSource) -> bool:
    """Return whether `train` would take the teacher's targets as they are."""
    vocabulary = teacher.tokenizer().get_vocab()
    size = min(id_range(vocabulary), teacher.meta_model.get_output_embeddings().out_features)
    try:
        check_vocabulary(student, student.tokenizer(), vocabulary, size)
    except InputError:
        return False
    return True
