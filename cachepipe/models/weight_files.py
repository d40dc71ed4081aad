"""Open a model's safetensors files as lazy tensors, and save a model one weight at a time."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from cachepipe.core.tensor_files import TensorInfo, read_header, write_tensors
from cachepipe.errors import InputError
from cachepipe.models.lazy import lazy_tensor, read

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_FILE_BYTES = 50 * 10**9  # the default shard size of transformers


def find_weight_files(location: str, revision: str | None) -> list[Path]:
    """List a model's safetensors files, downloading them for a Hub model. The list is empty for other formats."""
    find = partial(cached_file, location, revision=revision, _raise_exceptions_for_missing_entries=False)
    if single := find(_WEIGHTS):
        return [Path(single)]
    if index := find(_INDEX):
        return [Path(name) for name in get_checkpoint_shard_files(location, index, revision=revision)[0]]
    return []


def map_weight_files(location: str, revision: str | None) -> dict[str, Callable[[], Path]]:
    """Map each weight's name to a function that returns its file. A Hub model's shards are downloaded on demand."""
    find = partial(cached_file, location, revision=revision)
    if index := find(_INDEX, _raise_exceptions_for_missing_entries=False):
        files = json.loads(Path(index).read_bytes())["weight_map"]
        return {name: partial(lambda file: Path(str(find(file))), file) for name, file in files.items()}
    paths = find_weight_files(location, revision)
    return {name: partial(Path, path) for path in paths for name in safe_open(path, "pt").offset_keys()}


def open_weights(path: Path) -> dict[str, Tensor]:
    """Return a file's tensors as lazy tensors. Only the header is read now."""
    opened = path.stat()

    def read_into(offset: int, buffer: memoryview) -> None:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer) or path.stat().st_mtime_ns != opened.st_mtime_ns:
                raise InputError(f"{path} changed while it was being loaded. Run again.")

    def lazily(info: TensorInfo) -> Tensor:
        return lazy_tensor(info.shape, info.dtype, lambda rows: info[rows].read(read_into))

    return {name: lazily(info) for name, info in read_header(read_into, opened.st_size).items()}


def save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    """Call `model.save_pretrained`, but write the generation config without validating it.

    Older versions of transformers refuse to save the generation configs of many published models.
    """
    _keep_tower_prefix_(model)
    own = getattr(model, "generation_config", None)
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, **options)
    finally:
        model.generation_config = own
    if own is not None and model.can_generate():
        own.to_json_file(folder / "generation_config.json")


def _keep_tower_prefix_(model: Any) -> None:
    """Have a rebuilt model save a CLIP or SigLIP tower under `vision_model.`, as published checkpoints do.

    transformers 5 removes that prefix when it loads, and restores it only for the model that it loaded. Without the
    prefix, vLLM refuses the folder, and transformers 4 leaves the tower random.
    """
    if getattr(model, "_weight_conversions", None) is None:
        known = get_model_conversion_mapping(model, add_legacy=False)
        kept = [each for each in known if not isinstance(each, PrefixChange) or each.prefix_to_remove == "vision_model"]
        model._weight_conversions = kept or None


def save_model(model: Any, folder: Path, replaced: Mapping[str, Mapping[str, Tensor]] | None = None) -> None:
    """Write the same files as `save_pretrained`. Lazy weights are read into memory one at a time.

    `replaced` maps the name of a parameter to the named tensors that are stored in its place.
    """
    replaced = replaced or {}
    save_pretrained(model, folder, state_dict={})  # writes only the configs and any custom code
    (folder / _WEIGHTS).unlink(missing_ok=True)
    weights = model.state_dict(keep_vars=True)
    left_out = {name for name, source in model.all_tied_weights_keys.items() if weights[name] is weights[source]}
    left_out |= {*(model._keys_to_ignore_on_save or ()), *replaced}
    kept = {name: weight.detach() for name, weight in weights.items() if name not in left_out}
    stored = revert_weight_conversion(model, kept)  # for example, splits fused experts into separate weights
    stored |= {name: tensor for tensors in replaced.values() for name, tensor in tensors.items()}
    infos = {name: TensorInfo(weight.dtype, tuple(weight.shape)) for name, weight in stored.items()}
    split = split_state_dict_into_shards_factory(
        infos,
        get_storage_size=lambda info: info.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: infos[name] for name in names}, lambda name: [read(stored[name])])
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
