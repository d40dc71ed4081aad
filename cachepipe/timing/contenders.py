"""The models that `bench` times, and their drafts. All are checked before the first one loads."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import JsonValue
from transformers import GenerationConfig

from cachepipe.config.comparing import BenchOptions
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import TeacherSettings
from cachepipe.draft.dflash.architecture import DFlashArchitecture
from cachepipe.draft.files import SavedDraft
from cachepipe.draft.methods import method_of
from cachepipe.engines.drafting import drafting_engines, teacher_build
from cachepipe.errors import InputError
from cachepipe.models.generation import eos_token_ids
from cachepipe.models.introspection import lm_head_layer
from cachepipe.models.loading import ModelSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contender:
    """A model to time. `settings` says how it runs, and names any draft in vLLM's arguments."""

    source: ModelSource
    settings: TeacherSettings
    tokenizer: Any
    eos_ids: list[int]
    parameters: int
    is_teacher: bool  # whether it reads the teacher's context
    draft: str | None = None
    has_block_draft: bool = False


def has_context(recipe: Recipe) -> bool:
    teacher = recipe.teacher
    return any((teacher.system_prompt, teacher.system_prompt_file, teacher.examples, recipe.data.has_teacher_context))


def open_contenders(recipe: Recipe, options: BenchOptions, teacher: str | None) -> list[Contender]:
    """Return each model, followed by the model with each draft.

    The model named `teacher`, or the first if that is None, gets the teacher's context, revision and tokenizer. The
    other settings of `[teacher]` apply to every model.
    """
    if recipe.teacher.server:
        raise InputError("bench loads each model on this machine, so leave teacher.server out.")
    if options.draft and recipe.teacher.engine != "vllm":
        raise InputError("Only vLLM runs a draft. Add --engine vllm.")
    is_teacher = [_same_model(name, teacher) if teacher else not number for number, name in enumerate(options.model)]
    if has_context(recipe) and not any(is_teacher):
        log.warning("No model reads the teacher's context, because the teacher, %s, is not a --model.", teacher)
    models = [_open_model(recipe, name, is_teacher=flag) for name, flag in zip(options.model, is_teacher, strict=True)]
    return [*models, *(_with_draft(models[0], draft, options.draft_tokens) for draft in options.draft)]


def _same_model(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _open_model(recipe: Recipe, name: str, *, is_teacher: bool) -> Contender:
    own = {"model": name} if is_teacher else {"model": name, "revision": None, "tokenizer": None}
    settings = recipe.teacher.model_copy(update=own)
    source = ModelSource(name, "teacher", settings, recipe.storage.index_folder)
    if method_of(source.config.to_dict()):
        raise InputError(f"{name} is a draft. Give it as --draft, and its teacher as --model.")
    method = (getattr(source.config, "quantization_config", None) or {}).get("quant_method")
    if method in ("compressed-tensors", "torchao") and settings.engine != "vllm":
        log.warning(
            "transformers unpacks the weights of %s to floats, so its speed and memory say nothing of serving it. "
            "Add --engine vllm.",
            name,
        )
    tokenizer = source.tokenizer()
    eos_ids = eos_token_ids(source.generation_config(GenerationConfig.from_model_config(source.config)), tokenizer)
    return Contender(source, settings, tokenizer, eos_ids, source.meta_model.num_parameters(), is_teacher)


def _with_draft(model: Contender, name: str, tokens: int | None) -> Contender:
    """Add a draft to a model, with the arguments of the serving command that `cachepipe draft` prints."""
    if "speculative_config" in model.settings.vllm:
        raise InputError("Give --draft or teacher.vllm.speculative_config, and not both.")
    draft = SavedDraft.open(name, default_layers=[0, 1, 2])  # vLLM reads three blocks, unless the draft names others
    architecture, build = draft.architecture, teacher_build(model.source)
    width = lm_head_layer(model.source.meta_model).in_features
    if architecture.hidden_size != width or max(architecture.layers) >= build.blocks:
        raise InputError(
            f"{name} is the draft of another model: its width or its blocks do not fit {model.source.name}."
        )
    if (flags := drafting_engines(build, architecture.method, architecture.layers).get("vllm")) is None:
        raise InputError(f"vLLM does not serve {model.source.name}, a {build.architecture}, with a draft.")
    is_block_draft, tokens = isinstance(architecture, DFlashArchitecture), tokens or architecture.depth
    if is_block_draft and tokens > architecture.depth:
        raise InputError(
            f"{name} guesses all its tokens in one pass, and was trained for {architecture.depth}. "
            f"Lower --draft-tokens from {tokens}, or leave it out."
        )
    location = str(Path(name).expanduser())
    arguments: dict[str, JsonValue] = {"model_impl": flags[-1]} if flags else {}
    arguments["speculative_config"] = {
        "method": architecture.method,
        "model": location,
        "num_speculative_tokens": tokens,
    }
    return replace(
        model,
        settings=model.settings.model_copy(update={"vllm": arguments | model.settings.vllm}),
        parameters=model.parameters + _added_parameters(draft),
        draft=name,
        has_block_draft=is_block_draft,
    )


def _added_parameters(draft: SavedDraft) -> int:
    """Count the weights that vLLM cannot share with the teacher, as it does the embeddings and a whole frozen head."""
    model, shape = draft.model(torch.empty(0)), draft.architecture
    width, trained_width = model.head_widths()
    frozen_rows = shape.draft_vocab_size if shape.draft_vocab_size < shape.vocab_size else 0
    return sum(each.numel() for each in model.parameters()) + frozen_rows * (width - trained_width)
