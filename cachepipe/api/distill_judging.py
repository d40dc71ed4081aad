"""Let the judging of a `distill` job change, without running the teacher or training the student again."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from cachepipe.api.calls import calling
from cachepipe.api.functions import train
from cachepipe.config import commands
from cachepipe.config.recipe import Recipe
from cachepipe.data import Chat, Row, Tokens, chat_fields, image_fields, open_corpus
from cachepipe.errors import InputError
from cachepipe.results.training import TrainResult
from cachepipe.runtime.durable import replace_text
from cachepipe.runtime.local_output import read_record, write_record
from cachepipe.sampling.lines import fields_of_row
from cachepipe.sampling.sample import SampleOutput
from cachepipe.student.answers.in_training import AnswerTest
from cachepipe.student.answers.overlap import keys_in_training, prompt_key
from cachepipe.student.train import prepare
from cachepipe.training.job import TrainJob
from cachepipe.training.run_folder.folder import RUN, read_run

log = logging.getLogger(__name__)
_LEFT_OUT_FILE = "judged-prompts.json"  # in the run's folder: the keys of the prompts that training left out


@dataclass(frozen=True)
class Trained:
    """A finished run."""

    result: TrainResult
    new_judging: dict[str, Any] | None = None  # the identity of the judging, if it is not the run's own


def train_once(keywords: dict[str, Any], *, has_test: bool) -> Trained:
    """Call `train` with these keywords, unless its run is finished and differs only in how answers are judged."""
    run = keywords["out"]
    result = None if (run / RUN).exists() and read_run(run).result else train(**keywords)
    with calling(commands.TRAIN, keywords) as call:
        job = prepare(call.recipe)
        test, began = job.trainee.judge_answers, read_run(run).identity.get("answers")
        assert isinstance(test, AnswerTest)
        keys = [prompt_key(test.tokenizer, each) for each in test.inputs]
        if began == test.identity():
            write_record(run / _LEFT_OUT_FILE, {"keys": keys})
        elif began and not (began["best"] or call.recipe.answers.best):  # or else the judging chose `best/`
            as_begun = replace(job.folder, fingerprints=job.folder.fingerprints | {"answers": began})
            if finished := as_begun.finished_result():
                if has_test:  # the split keeps the held-out prompts out of training
                    _refuse_trained_prompts(job, test, keys)
                log.info("The student is judged again. Its model card and its run's page keep the earlier figures.")
                return Trained(finished, test.identity())
    result = result or train(**keywords)
    assert result
    return Trained(result)


def _refuse_trained_prompts(job: TrainJob, test: AnswerTest, keys: list[int]) -> None:
    left_out = read_record(job.folder.path / _LEFT_OUT_FILE, lambda record: set(record["keys"])) or set()
    learned = keys_in_training(set(keys) - left_out, job.data.ledgers[0], test.tokenizer)
    if texts := [prompt.text for prompt, key in zip(test.prompts.items, keys, strict=True) if key in learned]:
        raise InputError(
            f"{len(texts):,} of the {len(keys):,} prompts of --test were in the student's training data, such as "
            f"{texts[0][:80]!r}.",
            "Take them out of --test. Or delete run/ and model/, to train again without them.",
        )


def write_prompts(rows: Sequence[Row], path: Path, context_field: str | None) -> None:
    """Write the prompts and the other fields of these rows, in the form of the lines of `sample`."""

    def line(row: Row) -> str:
        if isinstance(content := row.content, Chat):
            fields = chat_fields(content.without_last_reply())
        else:
            assert isinstance(content, Tokens)
            fields = {"input_ids": content.input_ids.tolist(), "loss_mask": content.loss_mask.astype(int).tolist()}
            fields |= image_fields(content.images)
        return json.dumps(fields | {"origin": row.location} | fields_of_row(row, context_field), default=str) + "\n"

    replace_text(path, "".join(map(line, rows)))


def replies_to_test(folder: Path, recipe: Recipe) -> Path:
    """Return the file that was begun for the teacher's replies to the recipe's data, or else a free one."""
    wanted = [each.fingerprint for each in open_corpus(recipe.data, recipe.storage).sources], recipe.data.max_rows
    for number in count(1):
        path = folder / ("test-replies.jsonl" if number == 1 else f"test-replies-{number}.jsonl")
        state = SampleOutput(path).state()
        if not state or (state.identity["sources"], state.identity["data"].get("max_rows")) == wanted:
            break
    return path


def ignored_fields(replies: Path, given: Sequence[str], gold_field: str | None) -> list[str]:
    """Return `data.ignore_fields` for `sample`, which copies the gold field and need not warn that it is unread.

    Replies that were begun with another gold field, or with none, keep their list, since it is in their identity.
    """
    state = SampleOutput(replies).state()
    begun: list[str] = state.identity["data"]["ignore_fields"] if state else []
    return begun if state and list(given) in (begun, begun[:-1]) else [*given, *filter(None, [gold_field])]
