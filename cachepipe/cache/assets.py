"""The files that are stored once per cache: the tokenizer, the teacher's weights, and channel statistics."""

import json
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

from cachepipe.cache.format import records
from cachepipe.cache.format.compact_states import ChannelStatistics
from cachepipe.cache.format.records import Assets, FileRecord, TeacherShape, damaged, dump_record
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.mirror import checked_path
from cachepipe.cache.sharing import without_folders
from cachepipe.cache.store.base import unique_suffix
from cachepipe.core.targets import LMHead
from cachepipe.core.tensor_files import TensorInfo, write_tensors
from cachepipe.errors import InputError, first_line

_PADDING = "padding.safetensors"


class Padding(NamedTuple):
    """The rows [P, H] of the teacher's weights for ids that its tokenizer lacks, such as a draft's mask token."""

    embeddings: Tensor
    lm_head: Tensor


def write_assets(
    ledger: Ledger,
    save_tokenizer: Callable[[Path], object],
    lm_head: LMHead | None = None,
    embeddings: Tensor | None = None,
    statistics: Mapping[str, ChannelStatistics] | None = None,
    teacher_shape: TeacherShape | None = None,
    parent: Ledger | None = None,
    padding: Padding | None = None,
) -> None:
    """Store the tokenizer and any other assets that are given. `embeddings` is [V, H], and `statistics` is by layer.

    The teacher's weights and the statistics can instead be copied from a `parent` cache.

    Assets are committed like a unit: the files get unique names, and are then listed in an index that only one worker
    can create. A worker that loses that race deletes its files.
    """
    store, suffix = ledger.store, unique_suffix()
    scratch = store.scratch() / f"assets-{suffix}"

    def put_file(path: Path) -> FileRecord:
        # An older release does not know the padding, and its `repair` would delete that from the folder.
        file = FileRecord.of(path, f"assets/{suffix}{'-' if path.name == _PADDING else '/'}{path.name}")
        store.put_file(path, file.name)
        return file

    def put_tensors(name: str, **tensors: Tensor | None) -> FileRecord:
        present = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items() if tensor is not None}
        infos = {key: TensorInfo(tensor.dtype, tuple(tensor.shape)) for key, tensor in present.items()}
        write_tensors(scratch / name, infos, lambda key: [present[key]])
        return put_file(scratch / name)

    def put_copy(source: Ledger, file: FileRecord) -> FileRecord:
        with checked_path(source.store, file) as path:
            name = _PADDING if file == source.assets().padding else file.name.rpartition("/")[2]
            return put_file(shutil.copyfile(path, scratch / name))

    try:
        scratch.mkdir(parents=True)
        save_tokenizer(scratch)
        _drop_paths_(scratch / "tokenizer_config.json")
        tokenizer = [put_file(path) for path in sorted(scratch.iterdir()) if path.is_file() and path.suffix != ".py"]
        fields: dict[str, object] = {}
        if parent:
            theirs = parent.assets()
            files = {key: getattr(theirs, key) for key in ("head", "embeddings", "padding", "statistics")}
            copies = {file: put_copy(parent, file) for file in set(files.values()) if file}
            fields = {key: copies.get(file) for key, file in files.items()}
            fields |= {key: getattr(theirs, key) for key in ("head_scale", "head_softcap", "teacher_shape")}
        if teacher_shape:
            fields["teacher_shape"] = teacher_shape
        if statistics:
            by_name = {
                f"{layer}.{key}": tensor for layer, each in statistics.items() for key, tensor in vars(each).items()
            }
            fields["statistics"] = put_tensors("statistics.safetensors", **by_name)
        if padding and len(padding.embeddings):
            fields["padding"] = put_tensors(_PADDING, **padding._asdict())
        if lm_head is not None:
            fields["head"] = put_tensors("head.safetensors", weight=lm_head.weight, bias=lm_head.bias)
            fields |= {"head_scale": lm_head.scale, "head_softcap": lm_head.softcap}
            if embeddings is not None and embeddings.data_ptr() == lm_head.weight.data_ptr():  # tied weights
                fields["embeddings"] = fields["head"]
            elif embeddings is not None:
                fields["embeddings"] = put_tensors("embeddings.safetensors", weight=embeddings)
        assets = Assets(plan=ledger.plan.id, plan_copy=ledger.plan, tokenizer=tokenizer).model_copy(update=fields)
        if not store.create(records.ASSETS, dump_record(assets)):
            for file in assets.files():
                store.delete(file.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _drop_paths_(config_file: Path) -> None:
    """Remove local paths from a tokenizer's config. They are not needed, since its files are in the same folder."""
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    paths = {key: value for key, value in config.items() if key.endswith(("_file", "_path", "_dir"))}
    if local := {key for key, value in paths.items() if isinstance(value, str) and without_folders(value) != value}:
        config_file.write_text(json.dumps({key: config[key] for key in config if key not in local}, indent=2) + "\n")


class LazyLMHead:
    """The teacher's output layer, which turns a cache's exact targets into logits. It is read on first use."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._loading = ledger, threading.Lock()
        self._loaded: LMHead | None = None

    @property
    def loaded(self) -> LMHead:
        with self._loading:
            self._loaded = self._loaded or read_lm_head(self._ledger)
            return self._loaded


def read_lm_head(ledger: Ledger) -> LMHead:
    """Read the teacher's output layer, which a cache with exact targets or hidden states holds."""
    identity, assets = ledger.plan.identity, ledger.assets()
    if not identity.states():
        raise InputError(
            f"{ledger.store.location} does not hold the teacher's lm_head. Cache with --hidden or --exact."
        )
    final = identity.states().get("targets") or identity.hidden.get("final")
    tensors, file = _read_matrix(ledger, assets.head, "output layer", final.width if final else None)
    return LMHead(tensors["weight"], tensors.get("bias"), assets.head_scale, assets.head_softcap, file.checksum)


def read_embeddings(ledger: Ledger) -> Tensor:
    """Read the teacher's input embeddings [V, H], which a cache with hidden states holds."""
    if not ledger.plan.identity.hidden:
        raise InputError(f"{ledger.store.location} does not hold the teacher's embeddings. Cache with --hidden.")
    return _read_matrix(ledger, ledger.assets().embeddings, "embeddings", None)[0]["weight"]


def read_padding(ledger: Ledger) -> Padding | None:
    """Read the rows that follow those of `read_embeddings` and `read_lm_head`, if the cache holds any."""
    if (listed := ledger.assets().padding) is None:
        return None
    tensors, file = _read_tensors(ledger, listed, "padding")
    if tensors.keys() != set(Padding._fields) or any(tensor.ndim != 2 for tensor in tensors.values()):
        raise damaged(ledger.store.url(file.name), "is not the padding of the teacher's vocabulary")
    return Padding(**tensors)


def read_statistics(ledger: Ledger) -> dict[str, ChannelStatistics]:
    """Read the channel statistics of each compact layer."""
    identity = ledger.plan.identity
    if not (layers := identity.compact_layers()):
        return {}
    tensors, file = _read_tensors(ledger, ledger.assets().statistics, "channel statistics")
    shapes = {f"{layer}.{key}": (identity.hidden[layer].width,) for layer in layers for key in ("mean", "spread")}
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise damaged(ledger.store.url(file.name), "is not the channel statistics that the plan describes")
    return {layer: ChannelStatistics(tensors[f"{layer}.mean"], tensors[f"{layer}.spread"]) for layer in layers}


def _read_tensors(ledger: Ledger, file: FileRecord | None, what: str) -> tuple[dict[str, Tensor], FileRecord]:
    """Check and read a file of tensors. A file that cannot be parsed gives no tensors."""
    if file is None:
        raise damaged(ledger.store.url(records.ASSETS), f"does not list the teacher's {what}")
    with checked_path(ledger.store, file) as path:
        try:
            return {name: tensor.clone() for name, tensor in load_file(path).items()}, file
        except SafetensorError:
            return {}, file


def _read_matrix(
    ledger: Ledger, file: FileRecord | None, what: str, width: int | None
) -> tuple[dict[str, Tensor], FileRecord]:
    """Read a `weight` [V, H] and any `bias` [V], and check their shapes. H is checked only if `width` is given."""
    store, vocab_size = ledger.store, ledger.plan.identity.targets.vocab_size
    tensors, file = _read_tensors(ledger, file, what)
    stored_width = tensors["weight"].shape[-1:] if "weight" in tensors else ()
    shapes = {"weight": (vocab_size, *((width,) if width else stored_width)), "bias": (vocab_size,)}
    if "weight" not in tensors or any(tensor.shape != shapes.get(name) for name, tensor in tensors.items()):
        raise damaged(store.url(file.name), f"is not the {what} that the plan describes")
    return tensors, file


def read_tokenizer(ledger: Ledger) -> Tokenizer:
    """Load the cache's tokenizer from tokenizer.json. That file is only data, so loading it runs no code."""
    for file in ledger.assets().tokenizer:
        if file.name.endswith("/tokenizer.json"):
            with checked_path(ledger.store, file) as path:
                try:
                    return Tokenizer.from_file(str(path))
                except Exception:  # the library raises nothing more specific
                    raise damaged(ledger.store.url(file.name), "is not a tokenizer") from None
    raise damaged(ledger.store.url(records.ASSETS), "does not list a tokenizer.json")


def cached_tokenizer(ledger: Ledger) -> Any:
    """Load the cache's tokenizer in transformers, with its chat template. Code in the cache is never run."""
    from cachepipe.models.loading import load_tokenizer  # transformers takes seconds to import

    with tempfile.TemporaryDirectory() as folder:
        copy_tokenizer(ledger, Path(folder))
        try:
            return load_tokenizer(folder, role="student", trust_remote_code=False)
        except InputError as error:  # its advice is about a student's settings, which do not apply to a cache
            raise InputError(
                f"Cannot load the tokenizer of the cache at {ledger.store.location}: "
                f"{first_line(error.__cause__ or error).rstrip('. ')}.",
                "Code in a cache is never run. Use a copy of the teacher's tokenizer instead.",
            ) from error


def copy_tokenizer(ledger: Ledger, folder: Path) -> None:
    """Check the cache's tokenizer files, and copy them into `folder`."""
    for file in ledger.assets().tokenizer:
        with checked_path(ledger.store, file) as path:
            shutil.copyfile(path, folder / file.name.rpartition("/")[2])
