"""Write a model as a folder that `from_pretrained` loads, and check that the folder holds the same model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING

from cachepipe.config.models import ModelSettings
from cachepipe.errors import CachepipeError, first_line
from cachepipe.models.comparing import logit_error, mean_kl, plain_logits, portable_attention
from cachepipe.models.generation import eos_token_ids
from cachepipe.models.loading import Model, ModelSource
from cachepipe.models.processor import Processor, has_processor

LARGE_MODEL_BYTES = 2**26


class BadExportError(CachepipeError):
    """A saved model does not load, or does not match the trained model."""


def published_dtype(source: ModelSource) -> torch.dtype:
    """Return the dtype in the model's config if it is bf16 or fp16, and otherwise fp32."""
    dtype: torch.dtype | None = source.config.dtype or source.config.get_text_config(decoder=True).dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32


def precise_parts(model: Model, dtype: torch.dtype) -> list[str]:
    """Return the names of the parts, such as a router's bias, that stay in fp32 when the model is cast to `dtype`."""
    only_in_fp16 = model._keep_in_fp32_modules if dtype == torch.float16 else None
    return [*(model._keep_in_fp32_modules_strict or ()), *(only_in_fp16 or ())]


def convert_weights_(model: Model, dtype: torch.dtype) -> None:
    """Convert a model's parameters to the dtype in which it is to be saved, in place."""
    precise = precise_parts(model, dtype)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not any(part in name for part in precise):
            weight.data = weight.data.to(dtype)
    for config in (model.config, model.config.get_text_config(decoder=True)):
        config.dtype = dtype


def save_tokenizer_files(tokenizer: Any, folder: Path, processor: Processor | None = None) -> None:
    """Save a tokenizer and any processor beside a model, in a form that both transformers 4 and 5 can load."""
    tokenizer.save_pretrained(folder)
    if processor:
        processor.save(folder)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 takes only a dict under this name
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    path.write_text(json.dumps(_without_paths(settings), indent=2) + "\n")


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries of a config that say where its files were loaded from. Loading sets them again."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str) and "/" in value)
    }


def complete_folder(
    folder: Path, model: Model, tokenizer: Any, turn_end_ids: Sequence[int], processor: Processor | None = None
) -> None:
    """Add what serving engines need to a saved model: the EOS ids, the older config keys and the tokenizer."""
    if turn_end_ids:
        _add_eos_ids(folder, eos_token_ids(model.generation_config, tokenizer, turn_end_ids))
    _add_older_config_keys(folder)
    save_tokenizer_files(tokenizer, folder, processor)


def _add_eos_ids(folder: Path, eos_ids: Sequence[int]) -> None:
    """Set the ids at which generation stops, in the saved generation config, where engines look for them.

    The file is edited directly, because transformers refuses to save a config that fails its validation.
    """
    path = folder / "generation_config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    config.pop("_from_model_config", None)  # this flag makes loaders use the ids in config.json instead
    path.write_text(json.dumps(config | {"eos_token_id": list(eos_ids)}, indent=2) + "\n")


def _add_older_config_keys(folder: Path) -> None:
    """Add the older names of the settings that transformers 5 has renamed to `config.json`.

    Without the older names, transformers 4 and the engines built on it would silently use default values.
    """
    path = folder / "config.json"
    config = json.loads(path.read_bytes())
    for part in (config, config.get("text_config") or {}):
        part |= _older_rope_keys(part)
        aliases = CONFIG_MAPPING[part["model_type"]].attribute_map if part.get("model_type") in CONFIG_MAPPING else {}
        part |= {older: part[name] for older, name in aliases.items() if "experts" in older and name in part}
        if "dtype" in part:
            part["torch_dtype"] = part["dtype"]
    path.write_text(json.dumps(_without_paths(config), indent=2) + "\n")


def _older_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope, kind, keys = config.get("rope_parameters") or {}, config.get("model_type"), {}
    # These are the families in transformers 4 that have separate RoPE parameters for each layer type.
    if kind in ("gemma3_text", "gemma3n_text", "olmo3"):
        if "sliding_attention" in rope and kind != "olmo3":
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention", rope)
    if "rope_theta" not in rope:
        return keys
    names = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
    if kind in ("gpt_neox", "gpt_neox_japanese"):
        names = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    keys |= {older: rope[name] for name, older in names.items() if name in rope}
    return keys if rope.get("rope_type", "default") == "default" else keys | {"rope_scaling": rope}


def saved_source(folder: Path, settings: ModelSettings) -> ModelSource:
    """Describe a model that was saved with these settings, for loading on the CPU."""
    own = ModelSettings(trust_remote_code=settings.trust_remote_code, attention=portable_attention(settings.attention))
    return ModelSource(str(folder), "student", own, sees_images=has_processor(folder))


def check_folder(folder: Path, input_ids: Tensor, expected: Tensor, tolerance: float, settings: ModelSettings) -> float:
    """Load a saved model as a user would, and check its logits on `input_ids` with `check_logits`. Returns the KL.

    The model runs on the CPU in its stored dtype, or in fp32 if it is packed. A large model is read one weight at a
    time.
    """
    source = saved_source(folder, settings)
    is_large = sum(path.stat().st_size for path in folder.iterdir()) > LARGE_MODEL_BYTES
    try:
        source.tokenizer()
        with torch.random.fork_rng(devices=[]):
            dtype = torch.float32 if source.is_packed else source.config.dtype
            found = plain_logits(source.load_lazily(dtype) if is_large else source.load(dtype), input_ids)
    except Exception as error:
        raise BadExportError(f"it does not load and run ({first_line(error.__cause__ or error)})") from error
    return check_logits(found, expected, tolerance)


def check_logits(found: Tensor, expected: Tensor, tolerance: float) -> float:
    """Raise BadExportError if the `logit_error` exceeds `tolerance`. Otherwise return the mean KL(expected, found)."""
    if (error := logit_error(found, expected)) > tolerance:
        raise BadExportError(
            f"its logits are not the trained model's (the relative error is {error:.3g}, and the tolerance is "
            f"{tolerance:g})"
        )
    return mean_kl(expected, found)
