"""Write a draft's folder, which vLLM and SGLang load, and read one to start from."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.hub import cached_file

from cachepipe.core.lineage import Lineage
from cachepipe.core.tensor_files import TensorInfo, write_tensors
from cachepipe.draft.architecture import Architecture, flattened
from cachepipe.draft.methods import METHODS, method_of
from cachepipe.draft.model import DraftModel, probe_logits
from cachepipe.errors import InputError, first_line
from cachepipe.models.cards import write_card
from cachepipe.models.lazy import lazy_copy, materialize, read
from cachepipe.models.saving import BadExportError, check_logits
from cachepipe.models.weight_files import find_weight_files, open_weights
from cachepipe.training.objective import Exporter
from cachepipe.version import VERSION

EMBEDDINGS, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
_MASK_FILE = "mask_embedding.pt"  # vLLM reads the mask token's embedding from it


class DraftExporter(Exporter):
    def __init__(self, model: DraftModel, lineage: Lineage | None) -> None:
        self._model, self._lineage = model, lineage
        self.is_half_precision = model.embeddings.dtype != torch.float32

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        write_draft(self._model, weights, folder)
        if self._lineage:
            architecture = self._model.architecture
            speculation = {
                "method": architecture.method,
                "model": "FOLDER",
                "num_speculative_tokens": architecture.depth,
            }
            summary = (
                f"Trained with cachepipe {VERSION}. It has {sum(each.numel() for each in weights.values()):,} "
                "parameters, and holds a copy of its teacher's embeddings. It reads the outputs of the teacher's "
                f"blocks {', '.join(map(str, architecture.layers))}, and proposes {architecture.depth} tokens at a "
                f"time. To serve it, start its teacher in vLLM with `--speculative-config '{json.dumps(speculation)}'`."
            )
            title = f"{architecture.title} draft"
            write_card(self._lineage, folder, title, summary, tags=[architecture.method, "cachepipe"])

    def check(self, folder: Path, input_ids: Tensor, expected: Tensor, tolerance: float) -> None:
        cpu = torch.device("cpu")
        try:
            saved = SavedDraft.open(str(folder), [-1])
        except InputError as error:
            raise BadExportError(f"it does not load ({error})") from error
        materialize(model := saved.model(saved.weights()[EMBEDDINGS]), cpu)
        if model.architecture != self._model.architecture or not model.token_ids.equal(self._model.token_ids.cpu()):
            raise BadExportError("its config or its vocabulary is not the trained draft's")
        check_logits(probe_logits(model, input_ids, cpu), expected, tolerance)


def write_draft(model: DraftModel, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the model with these weights, which may be lazy, in the dtype of the teacher's embeddings."""
    architecture, dtype = model.architecture, model.embeddings.dtype
    padding = architecture.vocab_size - len(model.embeddings)
    tensors = weights | {EMBEDDINGS: pad(model.embeddings.cpu(), (0, 0, 0, padding))}
    if architecture.draft_vocab_size < architecture.vocab_size:
        ids = model.token_ids.cpu()
        tensors["d2t"] = ids - torch.arange(len(ids))  # engines add these offsets to the draft's own ids
        tensors["t2d"] = torch.zeros(architecture.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
    infos = {
        name: TensorInfo(dtype if each.is_floating_point() else each.dtype, tuple(each.shape))
        for name, each in tensors.items()
    }
    write_tensors(folder / "model.safetensors", infos, lambda name: [read(tensors[name])])
    config = architecture.config(str(dtype).removeprefix("torch."))
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config_file(location: str) -> Path:
    folder = Path(location)
    if not (folder / "config.json").exists() and (folder.is_absolute() or folder.is_dir()):
        raise ValueError("there is no folder with a config.json there")
    try:
        return Path(str(cached_file(location, "config.json")))
    except OSError as error:
        raise ValueError(f"there is no folder of that name, and the Hub gave none ({first_line(error)})") from error


def _stored_weights(files: list[Path]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for path in files:
        is_pickled = path.suffix == ".bin"
        stored |= torch.load(path, "cpu", weights_only=True, mmap=True) if is_pickled else open_weights(path)
    names = [name for name in stored if "rotary_emb." not in name]  # engines compute RoPE's tables again
    return {name.replace("midlayer.", "layers.0."): lazy_copy(stored[name]) for name in names}


@dataclass(frozen=True)
class SavedDraft:
    """A draft in a folder or on the Hub, whose weights are known to fit its config."""

    architecture: Architecture
    files: list[Path]
    names_layers: bool  # whether its config says which of the teacher's blocks it reads
    config: dict[str, Any]  # flattened

    @classmethod
    def open(cls, name: str, default_layers: list[int]) -> "SavedDraft":
        location = str(Path(name).expanduser()) if name.startswith("~") else name
        if Path(location, "run.json").exists():
            raise InputError(f"{name} is a run's folder. Give the draft in it: {Path(name, 'final')}")
        if Path(location).is_file():
            raise InputError(f"{name} is a file. Give the draft's folder or its Hub id.")
        try:
            config = json.loads(_config_file(location).read_bytes())
            if not isinstance(config, dict) or (method := method_of(config)) is None:
                raise ValueError("it is not an EAGLE 3, DSpark or DFlash draft")
            kind = METHODS[method].architecture_type
            architecture = kind.from_config(config, default_layers)
            names_layers = kind.from_config(config, [-1]) == architecture
            if cached_file(location, _MASK_FILE, _raise_exceptions_for_missing_entries=False):
                raise ValueError(f"it has a separate {_MASK_FILE}, which cachepipe's drafts do not")
            files = find_weight_files(location, None) or [Path(str(cached_file(location, "pytorch_model.bin")))]
            saved = cls(architecture.for_weights(_stored_weights(files)), files, names_layers, flattened(config))
            saved.model(torch.empty(0))
        except ValidationError as error:
            detail = error.errors()[0]
            cause = f"{' '.join(map(str, detail['loc']))} in its config: {detail['msg']}".strip()
        except json.JSONDecodeError as error:
            cause = f"it has a file that is not valid JSON ({error})"
        except KeyError as error:
            cause = f"its config has no {error}"
        except TypeError as error:
            cause = f"its config has a value of the wrong type, such as a number in quotes ({first_line(error)})"
        except Exception as error:  # the files are anyone's, and their readers raise errors of many kinds
            cause = first_line(error)
        else:
            return saved
        raise InputError(f"Cannot load the draft {name}: {cause.rstrip('.')}.")

    def weights(self) -> dict[str, Tensor]:
        """Return the draft's tensors as lazy tensors, under the names that `DraftModel` uses."""
        return self.architecture.new_weights(self.config) | _stored_weights(self.files)

    def model(self, embeddings: Tensor) -> DraftModel:
        """Build the draft with these embeddings, and with lazy weights. Those that train are in fp32.

        If the files have no lm_head, the draft shares its teacher's, which the caller must pass to `set_lm_head`.
        """
        architecture, weights = self.architecture, self.weights()
        ids = torch.arange(architecture.draft_vocab_size)
        if architecture.draft_vocab_size < architecture.vocab_size:
            if "d2t" not in weights or weights["d2t"].shape != ids.shape:
                raise ValueError("it has no d2t that gives the ids of its vocabulary")
            ids += read(weights["d2t"]).long()
            if len(ids.unique()) < len(ids) or not 0 <= ids.min() <= ids.max() < architecture.vocab_size:
                raise ValueError("its d2t does not give distinct ids of the teacher")
        with torch.device("meta"):
            model = METHODS[architecture.method](architecture, embeddings, ids)
        wanted = {name: list(weight.shape) for name, weight in model.state_dict().items()}
        if LM_HEAD not in weights and len(ids) == architecture.vocab_size:
            del wanted[LM_HEAD]
        found = {name: list(each.shape) for name, each in weights.items() if name not in ("d2t", "t2d")}
        if (shape := found.pop(EMBEDDINGS, None)) not in (None, [architecture.vocab_size, architecture.hidden_size]):
            raise ValueError(f"its {EMBEDDINGS} is {shape}, which is not its config's vocab_size by hidden_size")
        for name in sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            raise ValueError(
                f"its {name} is {found.get(name, 'missing')}, and its config with {len(architecture.layers)} "
                f"layer(s) of the teacher calls for {wanted.get(name, 'none')}"
            )
        dtypes = {name: weight.dtype for name, weight in model.state_dict().items()}
        model.load_state_dict({name: weights[name].to(dtypes[name]) for name in wanted}, strict=False, assign=True)
        return model
