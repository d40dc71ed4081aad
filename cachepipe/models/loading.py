"""Find, fingerprint and load a model and its tokenizer, from a folder or the Hub."""

import copy
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import xxhash
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils.hub import cached_file

from cachepipe.config.models import ModelSettings
from cachepipe.config.recipe import required
from cachepipe.config.storage import StorageSettings
from cachepipe.errors import CachepipeError, InputError, first_line, import_extra
from cachepipe.models.added_tokens import fold_vocabulary_, load_with_vocabulary_, stored_vocab_size
from cachepipe.models.devices import is_out_of_memory
from cachepipe.models.failures import explain_loading_errors
from cachepipe.models.hub_kernels import is_expandable, names_repository, refusing_hub_kernels
from cachepipe.models.lazy import lazy_parameters, materialize, read
from cachepipe.models.quantization.packed import LAYERS_FILE, PackedFolder
from cachepipe.models.weight_files import find_weight_files, map_weight_files, open_weights
from cachepipe.runtime.memo import WORTHWHILE_BYTES, Memo, file_stamp

log = logging.getLogger(__name__)
Model = Any  # a transformers model; the model classes have no useful common type
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class ModelSource:
    """A model's files at one revision, from which its config, tokenizer and weights are loaded on demand.

    `name` is a Hub id, a folder, or the path of a config's JSON file. It may name a LoRA adapter. `role` is the model's
    section of the recipe, "teacher" or "student", and is used in messages.
    """

    name: str
    role: str
    settings: ModelSettings
    index_dir: Path | None = None  # the folder that caches the hash of large weight files
    sees_images: bool = False  # whether to load an image tower that transformers could leave out

    def __post_init__(self) -> None:
        """Reject paths that are often given by mistake: a file, a cache or a run's folder."""
        if self.folder is None and Path(self.name).is_file():
            raise InputError(f"The {self.role} {self.name} is a file. Give the model's folder or its Hub id.")
        if self._has_file("plan.json") and not self._has_file("config.json"):
            raise InputError(f"{self.name} is a cache, which goes to --manifest. The {self.role} must be a model.")
        if self.folder and self.settings.revision:
            raise InputError(f"{self.role}.revision has no effect on the folder {self.name}. Leave it out.")
        if self._has_file("run.json") and not self._has_file("config.json"):
            raise InputError(f"{self.name} is a run's folder. Give the model in it: {Path(self.name, 'final')}")

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the cached config and meta model. A worker process loads them again if it needs them."""
        return {key: value for key, value in vars(self).items() if key not in ("meta_model", "config")}

    @property
    def folder(self) -> Path | None:
        """The local folder that holds the model's files, or None for a model on the Hub."""
        path = Path(self.name).expanduser()
        if _is_config(path):
            return path.resolve().parent
        return path.resolve() if path.is_dir() else None

    @cached_property
    def adapter_base(self) -> str | None:
        """The folder or Hub id of the base model if this is a LoRA adapter, and otherwise None."""
        with self._explain_errors():
            path = cached_file(
                self._location,
                "adapter_config.json",
                revision=self.settings.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
            if path is None:
                return None
            import_extra("peft", extra="lora")
            if self._has_file("config.json"):  # the base model is saved beside the adapter
                return self._location
            return str(json.loads(Path(path).read_bytes())["base_model_name_or_path"])

    @cached_property
    def adapter_vocab_size(self) -> int | None:
        """The vocabulary size of the embeddings or lm_head stored in an adapter, or None if it stores neither."""
        if self.adapter_base in (None, self._location):
            return None
        with self._explain_errors():
            return stored_vocab_size(self._location, self.revision, self._base.meta_model)

    @cached_property
    def is_packed(self) -> bool:
        """Whether cachepipe wrote this model as compressed-tensors, and so loads it itself."""
        method = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        if method != "compressed-tensors" or self.adapter_base:
            return False
        with self._explain_errors():
            options = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False}
            return cached_file(self._location, LAYERS_FILE, **options) is not None

    @cached_property
    def config(self) -> Any:
        """The transformers config. For an adapter, it is the base model's."""
        trust = self.settings.trust_remote_code
        with self._explain_errors():
            if _is_config(path := Path(self.name).expanduser()):
                return AutoConfig.from_pretrained(path, trust_remote_code=trust)
            if self.adapter_base:
                config = AutoConfig.from_pretrained(self.adapter_base, trust_remote_code=trust)
                if self.adapter_vocab_size:
                    config.get_text_config(decoder=True).vocab_size = self.adapter_vocab_size
                return config
            return AutoConfig.from_pretrained(self._location, revision=self.settings.revision, trust_remote_code=trust)

    @cached_property
    def revision(self) -> str | None:
        """The commit that a Hub model resolved to, or None for a local one."""
        if self.folder:
            return None
        with self._explain_errors():
            file = "adapter_config.json" if self.adapter_base else "config.json"
            return Path(str(cached_file(self.name, file, revision=self.settings.revision))).parent.name

    @cached_property
    def fingerprint(self) -> str:
        """A string that changes when the model does, and not when its folder moves.

        For a Hub model, the fingerprint is the commit. For a local model, it is a hash of the configs, the weights, any
        trusted code and an adapter's base model. Hashing reads every weight file, unless the hash is cached in
        `index_dir`.
        """
        if self.folder is None:
            return f"revision {self.revision}"
        digest = xxhash.xxh3_128()
        _ = self.config  # raises if the folder holds no model
        named = Path(self.name).expanduser()
        config_path = named if _is_config(named) else self.folder / "config.json"
        for path in (config_path, self.folder / "adapter_config.json"):
            settings = json.loads(path.read_bytes()) if path.exists() else {}
            settings.pop("transformers_version", None)
            digest.update(json.dumps(settings, sort_keys=True).encode())
        if self.adapter_base not in (None, self._location):
            digest.update(
                ModelSource(str(self.adapter_base), self.role, self.settings, self.index_dir).fingerprint.encode()
            )
        weights = sorted(self.folder.glob("*.safetensors")) or sorted(self.folder.glob("*model*.bin"))
        code = sorted(self.folder.glob("*.py")) if self.settings.trust_remote_code else []

        def hash_files() -> str:
            for path in weights + code:
                with path.open("rb") as file:
                    while chunk := file.read(2**22):
                        digest.update(chunk)
            return digest.hexdigest()

        if sum(path.stat().st_size for path in weights) < WORTHWHILE_BYTES:
            return hash_files()
        stamps = [file_stamp(path) for path in weights + code]
        return str(Memo(self.index_dir, "model", digest.hexdigest(), stamps).get(hash_files))

    def file_stamps(self) -> list[tuple[str, int, int]]:
        """Return the name, size and mtime of each local weight file, to detect cheaply that the model was replaced."""
        paths = [*self.folder.glob("*.safetensors"), *self.folder.glob("*model*.bin")] if self.folder else []
        return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)

    def weight_readers(self) -> dict[str, Callable[[], Tensor]]:
        """Map the name of each weight in the model's safetensors files to a function that reads only that weight."""

        def read_one(name: str, file: Callable[[], Path]) -> Tensor:
            with self._explain_errors():
                weight: Tensor = safe_open(file(), "pt").get_tensor(name).clone()  # a view would keep the file mapped
            return weight

        with self._explain_errors():
            files = map_weight_files(self._location, self.revision)
        return {name: partial(read_one, name, file) for name, file in files.items()}

    def has_file(self, name: str) -> bool:
        """Return whether the model has a file of this name, in its folder or on the Hub."""
        return self._find_file(name) is not None

    def json_file(self, name: str) -> dict[str, Any]:
        """Read one of the model's JSON files, or else that of an adapter's base model. A missing file is empty."""
        if path := self._find_file(name):
            with self._explain_errors():
                return dict(json.loads(path.read_bytes()))
        return self._base.json_file(name) if self.adapter_base not in (None, self._location) else {}

    def _find_file(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if self._has_file(name) else None
        with self._explain_errors():
            path = cached_file(self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def with_images(self, has_images: bool) -> "ModelSource":
        """Return the source from which to load the model for data that `has_images`, or that has none."""
        return replace(self, sees_images=True) if has_images else self

    def generation_config(self, default: Any = None) -> Any:
        """Load the model's generation config. If it has none, return `default` or an empty one."""
        with suppress(OSError):  # a folder with only a tokenizer has none
            return transformers.GenerationConfig.from_pretrained(
                self._location, revision=self.settings.revision or "main"
            )
        return default or transformers.GenerationConfig()

    def has_tokenizer(self) -> bool:
        """Return whether the settings name a tokenizer or the model's folder has one. Always true for a Hub model."""
        return bool(self.settings.tokenizer or not self.folder or any(map(self._has_file, _TOKENIZER_FILES)))

    def tokenizer(self) -> Any:
        """Load the tokenizer named in the settings, or else the model's, or else that of an adapter's base model."""
        trust = self.settings.trust_remote_code
        if self.settings.tokenizer:
            # The revision is the model's. It applies to the tokenizer only when no model is named.
            revision = None if self.settings.model else self.settings.revision
            return load_tokenizer(self.settings.tokenizer, role=self.role, revision=revision, trust_remote_code=trust)
        if self.has_tokenizer():
            return load_tokenizer(self._location, role=self.role, revision=self.revision, trust_remote_code=trust)
        if self.adapter_base:
            return load_tokenizer(self.adapter_base, role=self.role, trust_remote_code=trust)
        _ = self.config  # if the folder holds no model at all, raise that error instead
        raise InputError(f"{self.name} has no tokenizer. Save one there, or set {self.role}.tokenizer.")

    @cached_property
    def meta_model(self) -> Model:
        """The model on the meta device: its modules and shapes, without weights."""
        with torch.device("meta"):
            return self.random(torch.float32)

    def without_weights(self, dtype: torch.dtype) -> Model:
        """Build a new model on the meta device, with its adapter if it has one."""
        with torch.device("meta"):
            model = self.random(dtype)
            if self.adapter_base:
                peft = import_extra("peft", extra="lora")
                config = peft.PeftConfig.from_pretrained(self._location, revision=self.revision)
                if self.adapter_vocab_size:
                    peft.get_peft_model(model, config)
                    fold_vocabulary_(model)
                else:
                    model.add_adapter(config)
        return model

    def random(self, dtype: torch.dtype) -> Model:
        """Build the model from its config, with random weights, in eval mode."""
        with self._explain_errors(), self._only_allowed_kernels():
            return self._from_config(dtype)

    def random_lazily(self, dtype: torch.dtype) -> Model:
        """Build the same model as `random`, with weights that take no memory until they are read."""
        random_state = torch.get_rng_state()
        with self._explain_errors(), self._trying_lazily(), self._only_allowed_kernels(), lazy_parameters():
            return self._from_config(dtype)
        torch.set_rng_state(random_state)
        return self.random(dtype)

    def load_lazily(self, dtype: torch.dtype) -> Model:
        """Return the same model as `load`, with weights that stay in their files until they are read.

        Adapters, most quantised models and models without safetensors files are always loaded whole. If lazy loading
        fails for any other model, it is loaded whole with a warning.
        """
        if self.is_packed:
            return self._load_packed(dtype, lambda weight: weight)
        is_plain = not (self.adapter_base or getattr(self.config, "quantization_config", None))
        with self._explain_errors(), self._trying_lazily(), self._only_allowed_kernels():
            if is_plain and (files := find_weight_files(self._location, self.revision)):
                weights = {name: weight for path in files for name, weight in open_weights(path).items()}
                return self._from_weights(weights, dtype)
        return self.load(dtype)

    def load(self, dtype: torch.dtype | Literal["auto"], **device_options: Any) -> Model:
        """Load the model with its weights, in eval mode. Raises InputError if any weight is missing.

        `device_options`, such as `device_map`, go to `from_pretrained`.
        """
        if not self.is_packed:
            self._refuse_misread_experts()
            return self.load_in_transformers(dtype, **device_options)
        own: torch.dtype = self.config.dtype if dtype == "auto" else dtype
        if not isinstance(device := device_options.get("device_map", torch.device("cpu")), torch.device):
            return self._load_packed(own, read, **device_options)
        materialize(model := self.load_lazily(own), device)  # the host holds one unpacked weight at a time
        return model

    def _refuse_misread_experts(self) -> None:
        """transformers drops the global scale of packed NVFP4 experts, and so would load other weights in silence."""
        groups = (getattr(self.config, "quantization_config", None) or {}).get("config_groups") or {}
        has_global_scales = any(
            (each.get("weights") or {}).get("strategy") == "tensor_group" for each in groups.values()
        )
        has_experts = has_global_scales and any(hasattr(each, "has_gate") for each in self.meta_model.modules())
        if has_experts or not getattr(self.config, "loads_in_transformers", True):
            raise InputError(
                f"transformers would misread the quantised weights of {self.name}.",
                f"If cachepipe made it, copy its {LAYERS_FILE} too. Otherwise run it with --engine vllm.",
            )

    def _load_packed(self, dtype: torch.dtype, prepare: Callable[[Tensor], Tensor], **device_options: Any) -> Model:
        """Build the plain model with the rounded weights, which `prepare` gets lazily, and make it round its inputs."""
        with self._explain_errors(), self._only_allowed_kernels():
            packed = PackedFolder(self._location, self.revision)
            weights = packed.state_dict()
            weights |= {name: weights[name].to(dtype) for name in packed.matrices}
            model = self._from_weights({name: prepare(each) for name, each in weights.items()}, dtype, **device_options)
            packed.round_inputs_(model)
        return model

    def _from_weights(self, weights: dict[str, Tensor], dtype: torch.dtype, **device_options: Any) -> Model:
        """Build the model from plain weights, which have the names of its checkpoint or its own."""
        transformers.utils.logging.disable_progress_bar()
        config = copy.deepcopy(self.meta_model.config)
        quantization = vars(config).pop("quantization_config", None)
        model, loading_info = type(self.meta_model).from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=dtype,
            attn_implementation=self._attention,
            output_loading_info=True,
            use_kernels=False,
            **device_options,
        )
        if missing := loading_info["missing_keys"]:
            raise ValueError(f"{min(missing)} was not found")
        if quantization:
            model.config.quantization_config = quantization
        model.name_or_path = model.config.name_or_path = self._location
        model.generation_config = self.generation_config(model.generation_config)
        return self._checked(model, ())

    def load_in_transformers(self, dtype: torch.dtype | Literal["auto"], **device_options: Any) -> Model:
        """As `load`, but always through `from_pretrained`, as a user's own code would."""
        transformers.utils.logging.disable_progress_bar()
        if self.adapter_vocab_size:
            model = self._base.load(dtype, **device_options)
            with self._explain_errors():
                is_loaded = load_with_vocabulary_(model, self._location, self.revision, self.adapter_vocab_size)
            if not is_loaded:
                raise unsupported_adapter(self.name)
            return self._checked(model, ())
        options = self._options() | device_options
        if self.is_expanded:
            options["config"] = config = copy.deepcopy(self.config)
            config.quantization_config["dequantize"] = True
            log.info(
                "%s is dequantised to plain floats. To keep it quantised and run it with kernels from the Hub, set "
                "%s.hub_kernels = true.",
                self.name,
                self.role,
            )
        with self._explain_errors(), self._only_allowed_kernels():
            model, loading_info = self._auto_class().from_pretrained(
                self._location,
                revision=self.revision,
                dtype=dtype,
                output_loading_info=True,
                use_kernels=False,
                **options,
            )
        if getattr(model.config, "quantization_config", None) and not self._may_fetch_kernels:
            # Some quantisation methods download their kernel only during the first forward pass.
            model.forward = refusing_hub_kernels(self.name, self.role)(model.forward)
        return self._checked(model, loading_info["missing_keys"])

    @property
    def is_expanded(self) -> bool:
        """Whether `load` dequantises the weights to plain floats, so that they need no kernel from the Hub."""
        return is_expandable(self.config) and not self.settings.hub_kernels

    @property
    def _may_fetch_kernels(self) -> bool:
        return self.settings.hub_kernels or names_repository(self.settings.attention)

    def _only_allowed_kernels(self) -> AbstractContextManager[None]:
        return nullcontext() if self._may_fetch_kernels else refusing_hub_kernels(self.name, self.role)

    def _checked(self, model: Model, missing_keys: Iterable[str]) -> Model:
        """Finish loading: reject a model with missing weights, correct its config, and switch it to eval mode."""
        if missing := sorted(missing_keys):
            if self.adapter_base and any("lora_" in name for name in missing):
                raise unsupported_adapter(self.name)
            raise InputError(
                f"{self.name} has no weights for {', '.join(missing[:3])} ({len(missing)} in all), which would be left "
                "random. Give a complete causal language model."
            )
        if model.config.model_type != self.config.model_type:
            log.info("Only the text model of %s is loaded and saved.", self.name)
        _correct_tied_flag_(model)
        return model.eval()

    def _from_config(self, dtype: torch.dtype) -> Model:
        return self._auto_class().from_config(copy.deepcopy(self.config), dtype=dtype, **self._options()).eval()

    @contextmanager
    def _trying_lazily(self) -> Iterator[None]:
        """If the block fails on a lazy weight, warn and suppress the error, so that the caller can load eagerly.

        torch raises RuntimeError or TypeError for an operation that a lazy tensor does not support. ValueError means
        that `open_weights` cannot read a file, or that a weight was not found.
        """
        try:
            yield
        except (RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, CachepipeError) or is_out_of_memory(error):
                raise
            log.warning(
                "%s cannot be loaded one weight at a time (%s), so each process loads the whole model into memory.",
                self.name,
                first_line(error).rstrip("."),
            )

    @property
    def _base(self) -> "ModelSource":
        return replace(self, name=str(self.adapter_base), settings=self.settings.model_copy(update={"revision": None}))

    @property
    def _location(self) -> str:
        return str(self.folder or self.name)

    def _has_file(self, name: str) -> bool:
        return self.folder is not None and (self.folder / name).exists()

    def _options(self) -> dict[str, Any]:
        """Return the keyword arguments that `from_config` and `from_pretrained` share."""
        options: dict[str, Any] = {"trust_remote_code": self.settings.trust_remote_code}
        return options | ({"attn_implementation": self._attention} if self._attention else {})

    @property
    def _attention(self) -> str | None:
        """The attention implementation to request from transformers.

        A model with an attention soft cap gets eager attention. sdpa ignores the cap, but older versions of
        transformers still choose sdpa by default.
        """
        is_capped = getattr(self.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        return self.settings.attention or ("eager" if is_capped else None)

    def _auto_class(self) -> Any:
        """Choose the class that loads this model: a causal LM if there is one, or else an image-and-text model."""
        kind, remote_classes = type(self.config), getattr(self.config, "auto_map", ())
        if self.sees_images:
            if kind not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or self.config.is_encoder_decoder:
                raise InputError(f"The data has images, and {self.name} reads only text. Give an image-text model.")
            return AutoModelForImageTextToText
        if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote_classes:
            return AutoModelForCausalLM
        if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not self.config.is_encoder_decoder:
            return AutoModelForImageTextToText
        raise InputError(f"{self.name} is a {self.config.model_type} model. Give a causal language model.")

    def _explain_errors(self) -> AbstractContextManager[None]:
        is_expanded = "config" in vars(self) and self.is_expanded
        advice = f" Or keep it quantised, with {self.role}.hub_kernels = true." if is_expanded else ""
        return explain_loading_errors(f"the {self.role}", self.name, self.role, advice)


def teacher_source(settings: ModelSettings, storage: StorageSettings) -> ModelSource:
    """Return the source of the recipe's teacher. Raises InputError if the recipe names no teacher."""
    return ModelSource(
        required(settings.model, "--teacher", "teacher.model"), "teacher", settings, storage.index_folder
    )


def unsupported_adapter(name: str) -> InputError:
    """Return the error for an adapter that is not plain LoRA."""
    return InputError(
        f"{name} is an adapter other than plain LoRA on linear layers, such as DoRA. Merge it into its base with "
        "peft's merge_and_unload, save that model, and give its folder."
    )


def load_tokenizer(name: str, *, role: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Load a tokenizer from a folder or the Hub. `role` is the section of the recipe that an error points to."""
    with explain_loading_errors("a tokenizer from", name, role):
        location = str(Path(name).expanduser()) if name.startswith("~") else name
        return AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=trust_remote_code)


def _correct_tied_flag_(model: Model) -> None:
    """Clear `tie_word_embeddings` if the lm_head and the embeddings are in fact separate weights.

    Model merging often leaves the flag set by mistake. transformers then loads both matrices but keeps the flag, so the
    next model built from the config would tie them.
    """
    configs = (model.config, model.config.get_text_config(decoder=True))
    if not (tied := [config for config in configs if getattr(config, "tie_word_embeddings", False)]):
        return
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, lm_head = (getattr(layer, "weight", None) for layer in layers)
    if embeddings is not None and lm_head is not None and embeddings is not lm_head:
        for config in tied:
            config.tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _is_config(path: Path) -> bool:
    return path.suffix == ".json" and path.is_file()
