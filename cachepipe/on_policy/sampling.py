"""`cachepipe sample`: a model answers prompts, and the ids that it drew are written for `cache` to score."""

import json
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cachepipe.config.recipe import Recipe, differences, refuse_changes, required
from cachepipe.data import Renderer, Row, Text, open_corpus
from cachepipe.documents import Tokenized
from cachepipe.durable import replace_text
from cachepipe.errors import InputError
from cachepipe.logs import progress
from cachepipe.models.backbone import Backbone
from cachepipe.models.devices import available_devices, compute_dtype
from cachepipe.models.generation import Ids, eos_token_ids, generate
from cachepipe.models.introspection import fit_length
from cachepipe.models.vocabulary import id_range
from cachepipe.signals import StoppedError, deferring_signals, stop_requested
from cachepipe.student.build import StudentSpec, load_for_inference, student_source

log = logging.getLogger(__name__)
_BATCHES_A_SAVE = 4


def prompt_of(renderer: Renderer, row: Row, max_length: int) -> Tokenized | str:
    """The row's prompt, or the reason why it is dropped. Plain text is a prompt to continue."""
    if isinstance(row.content, Text):
        rendered = renderer.render([row])
        prompt = rendered.documents[0] if rendered.documents else next(iter(rendered.dropped), "no_prompt")
    else:
        prompt = renderer.prompt(row)
    return prompt if isinstance(prompt, str) or len(prompt.input_ids) < max_length else "prompt_too_long"


def answered(prompt: Tokenized, reply: Ids) -> Tokenized:
    """The prompt followed by its reply, of which only the reply is learned."""
    input_ids = np.concatenate([prompt.input_ids, reply])
    return replace(prompt, input_ids=input_ids, loss_mask=np.arange(len(input_ids)) >= len(prompt.input_ids))


def sample(recipe: Recipe) -> dict[str, Any]:
    """Have the student answer each prompt, and write the documents as JSON Lines. Returns their counts.

    The file appears when it is whole. Beside it, `<name>.state` says how far it is and what it was started with.
    """
    settings, source = recipe.sample, student_source(recipe.student, recipe.storage)
    if "://" in (name := required(settings.out, "--out", "sample.out")) or Path(name).is_dir():
        raise InputError("The --out of sample must be a local file, such as answers.jsonl.")
    out = Path(name).expanduser().absolute()
    partial, state_path = (out.with_name(out.name + suffix) for suffix in (".partial", ".state"))
    data = fit_length(recipe.data, source)
    corpus, tokenizer = open_corpus(data, recipe.storage, pinned=_earlier_sources(state_path)), source.tokenizer()
    renderer = Renderer(tokenizer, data)
    identity = {
        "model": source.fingerprint,
        "template": renderer.template_fingerprint,
        "sources": [each.fingerprint for each in corpus.sources],
        "data": data.identity(),
        "sample": settings.model_dump(exclude={"out", "batch_size"}),
        "student": recipe.student.changes() | ({"seed": recipe.train.seed} if recipe.student.random_init else {}),
    }
    state = _earlier_state(out, partial, state_path, identity)
    student = StudentSpec(source, tokenizer, recipe.student, recipe.lora, recipe.train.seed)
    if state and identity["student"] and "student" not in state["identity"]:
        log.warning("%s was begun with the student as it is stored, so it goes on with that.", out)
        student, identity = replace(student, settings=recipe.student.unchanged()), state["identity"]
    counts, dropped = Counter[str](state.get("counts")), Counter[str](state.get("dropped"))
    if out.exists():
        log.info("%s is already done.", out)
        return _summary(out, counts, dropped)

    device = available_devices(recipe.student.devices, role="student")[0]
    backbone = Backbone(load_for_inference(student, compute_dtype(recipe.student.dtype, device), device), device)
    eos_ids, vocab_size = eos_token_ids(backbone.model.generation_config, tokenizer), id_range(tokenizer.get_vocab())
    out.parent.mkdir(parents=True, exist_ok=True)
    bar = progress("sample", total=corpus.rows, initial=counts["rows"], unit="row")
    with deferring_signals(), partial.open("ab") as file, bar:
        file.truncate(counts["bytes"])
        while rows := corpus.read(counts["rows"], counts["rows"] + _BATCHES_A_SAVE * settings.batch_size):
            found = [prompt_of(renderer, row, data.max_length) for row in rows]
            prompts = {n: each for n, each in enumerate(found, counts["rows"]) if not isinstance(each, str)}
            seeds, ids = [(settings.seed, number) for number in prompts], [each.input_ids for each in prompts.values()]
            replies = generate(
                backbone, ids, seeds, settings, max_length=data.max_length, eos_ids=eos_ids, vocab_size=vocab_size
            )
            documents = list(map(answered, prompts.values(), replies))
            # Unless given a fraction here, leave the split to `cache`, or its own --eval-fraction would be ignored.
            lines = _lines(documents, tokenizer, with_split="eval_fraction" in recipe.data.model_fields_set)
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
            dropped.update(each for each in found if isinstance(each, str))
            counts.update(
                rows=len(rows), documents=len(documents), bytes=len(lines), loss_tokens=sum(map(len, replies))
            )
            counts.update(tokens=sum(len(each.input_ids) for each in documents))
            counts.update(unfinished=sum(reply[-1] not in eos_ids for reply in replies))
            replace_text(state_path, json.dumps({"identity": identity, "counts": counts, "dropped": dropped}) + "\n")
            bar.update(len(rows))
            if stop_requested():
                raise StoppedError
    if not counts["documents"]:
        partial.unlink()
        state_path.unlink(missing_ok=True)
        raise InputError(
            f"None of the {counts['rows']} rows has a prompt that fits ({dict(dropped)}). Check the fields."
        )
    partial.rename(out)
    corpus.remove_copies()
    return _summary(out, counts, dropped)


def _earlier_sources(state_path: Path) -> list[str]:
    try:
        return list(json.loads(state_path.read_bytes())["identity"]["sources"])
    except (FileNotFoundError, ValueError):
        return []


def _earlier_state(out: Path, partial: Path, state_path: Path, identity: dict[str, Any]) -> dict[str, Any]:
    """The state to resume from, which is empty for a fresh start. Refuses output that was begun differently."""
    if not (out.exists() or partial.exists()):
        return {}
    try:
        state: dict[str, Any] = json.loads(state_path.read_bytes())
    except (FileNotFoundError, ValueError):
        if out.exists():
            raise InputError(f"{out} exists already. Remove it, or choose another --out.") from None
        return {}
    # The first release made no changes to the student here, and so recorded none.
    refuse_changes(str(out), differences({"student": identity["student"]} | state["identity"], identity))
    if (size := (out if out.exists() else partial).stat().st_size) != state["counts"]["bytes"]:
        if out.exists():
            raise InputError(f"{out} has changed since it was written. Remove it, or choose another --out.")
        if size < state["counts"]["bytes"]:
            return {}
    return state


def _lines(documents: Sequence[Tokenized], tokenizer: Any, *, with_split: bool) -> bytes:
    """The documents as JSON Lines. `cache` reads only the ids, since `decoded` may not encode to them again."""
    rows = (
        {
            "input_ids": document.input_ids.tolist(),
            "loss_mask": document.loss_mask.astype(int).tolist(),
            **({"split": document.split} if with_split else {}),
            "origin": document.source,
            "decoded": tokenizer.decode(document.input_ids[document.loss_mask].tolist()),
        }
        for document in documents
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _summary(out: Path, counts: Counter[str], dropped: Counter[str]) -> dict[str, Any]:
    names = ("rows", "documents", "tokens", "loss_tokens", "unfinished")
    return {"out": str(out), **{name: counts[name] for name in names}, "dropped": dict(dropped)}
