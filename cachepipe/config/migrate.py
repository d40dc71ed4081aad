"""Bring what an earlier release stored into today's form. Each function is applied as its record is loaded.

The values here are those that were in effect when a record left a setting out. They must not follow today's defaults.
A new setting that enters an identity gets a line here, with the value that gives the behaviour from before it existed.
"""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

_DATA: dict[str, Any] = {
    "template_kwargs": {},
    "learn": "assistant",
    "max_length": 2048,
    "when_too_long": "cut",
    "append_eos": False,
    "eval_fraction": 0.01,
    "min_characters": 0,
    "min_loss_tokens": 1,
    "ignore_fields": [],
    "skip_bad_rows": False,
    "shuffle": False,
    "seed": 0,
    "when_exhausted": "stop",
}
_SOURCE = {"text_rows": "line"}
_TABLES: dict[str, dict[str, Any]] = {
    "sample": {"top_p": 1.0, "samples": 1},
    "loss": {"skew": 0.1, "control_variate": True, "tail_weight": 1.0},
    "draft": {"method": "eagle3", "keeps_embeddings": False},
    "optimizer": {"name": "adamw", "decay_ratio": 0.2},
}
_EAGLE3 = {"norm_before_fc": False, "norm_before_residual": False, "qk_norm": False, "sliding_window": None}
_REMOVED_FROM_DATA = "row_rules"
STORED_REPLY_TOKENS = 256  # the `max_new_tokens` of work that was begun with that as the default
SYSTEM_PROMPT_KEY = "teacher_system_prompt"  # this key and the next two are in an identity's `data`
EXAMPLES_KEY = "teacher_examples"
PROMPT_ONCE_KEY = "teacher_system_prompt_once"  # without it, a row that has the same prompt shows it twice
CONTEXT_KEYS = (SYSTEM_PROMPT_KEY, EXAMPLES_KEY, PROMPT_ONCE_KEY)
_ENGINE_PATHS = ("hf_config_path", "model_weights")  # vLLM's arguments that are paths or URLs


def prompt_record(system_prompt: str | None) -> dict[str, Any]:
    """Return what an identity's `data` holds of the teacher's system prompt: a hash, since identities are shared."""
    return {SYSTEM_PROMPT_KEY: hashed(system_prompt)} if system_prompt else {}


def engine_record(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an identity holds of an engine's arguments: a hash in place of each path or URL."""
    paths = {key: hashed(changes[key]) for key in _ENGINE_PATHS if isinstance(changes.get(key), str)}
    return dict(changes) | paths


def hashed(text: str) -> dict[str, str]:
    """Return what an identity holds in place of a private text."""
    return {"sha256": hashlib.sha256(text.encode()).hexdigest()}


def migrate_data(data: Mapping[str, Any], sources: int) -> dict[str, Any]:
    """Complete the `[data]` settings in the identity of something that was made from this many sources."""
    of_sources = {f"sources.{index}.{key}": value for index in range(sources) for key, value in _SOURCE.items()}
    kept = {key: value for key, value in data.items() if key != _REMOVED_FROM_DATA}
    of_prompt = prompt_record(prompt) if isinstance(prompt := data.get(SYSTEM_PROMPT_KEY), str) else {}
    return copy.deepcopy(_DATA) | of_sources | kept | of_prompt


def migrate_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the identity of a run, or of the output of `sample`."""
    tables = {name: values | identity[name] for name, values in _TABLES.items() if name in identity}
    data = {"data": migrate_data(identity["data"], len(identity["sources"]))} if "data" in identity else {}
    migrated: dict[str, Any] = {"student": {}} | copy.deepcopy(dict(identity)) | tables | data
    if "draft" in migrated and migrated["draft"]["method"] == "eagle3":
        migrated["draft"] = _EAGLE3 | migrated["draft"]
    if "optimizer" in migrated and "quantize" in (student := migrated["student"]):
        unchanged = {"weight_only": False, "keep_fp8": [], "keep_float": []}
        migrated["student"] = unchanged | {"quantize_experts": not student["quantize"]} | student
    if "sample" in migrated:
        migrated.setdefault("split", "whole prompt")
        if "system_prompt" in (context := migrated.get("teacher", {})):
            context |= prompt_record(context.pop("system_prompt"))
    if "rounds" in migrated and migrated["caches"]["targets"]["top_k"]:  # a scratch cache's sparse codec is free
        migrated["caches"]["targets"]["codec"] = None
    if "rounds" in migrated and "vllm" in (teacher := migrated["caches"].get("teacher") or {}):
        teacher["vllm"] = engine_record(teacher["vllm"])
    return migrated


def migrate_recipe(tables: dict[str, Any]) -> dict[str, Any]:
    """Drop from a recipe's file the settings that no longer exist."""
    if isinstance(data := tables.get("data"), dict):
        data.pop(_REMOVED_FROM_DATA, None)
    return tables


def migrate_result(result: dict[str, Any]) -> dict[str, Any]:
    """Complete the result of a run. One that does not count its computed tokens shared no prefixes."""
    return {"computed_tokens": result.get("tokens")} | result


def command_of(identity: dict[str, Any], measure: str) -> str:
    """Infer the command of a stored run whose `run.json` does not name it."""
    return "rounds" if measure == "rounds" else "draft" if "draft" in identity else "train"
