"""Read only the output layer from a checkpoint, to turn an inference engine's hidden states into logits.

Models apply scales and soft caps around the lm_head, and configs name these in many ways. They are therefore measured,
by running the model's own code without weights and with a stub in place of its decoder.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from cachepipe.core.targets import LMHead
from cachepipe.errors import InputError
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.introspection import lm_head_layer
from cachepipe.models.loading import Model, ModelSource

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm")
_WRAPPERS = {"model", "language_model", "text_model", "transformer"}  # checkpoints differ in which of these they name
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class FinalNorm:
    """A decoder's final norm: states = gain * x + shift, where each row of x has a mean square of 1."""

    gain: Tensor  # [H]
    shift: Tensor  # [H]

    def errors(self, states: Tensor) -> Tensor:
        """Return the relative distance [N] of each row of `states` [N, H] from a possible output of this norm."""
        used = self.gain != 0
        normalised = (states - self.shift).mul_(torch.where(used, 1 / self.gain, 0))
        errors: Tensor = normalised.norm(dim=1) / math.sqrt(len(used)) - 1
        return errors.abs() if used.all() else errors.relu()  # a zero gain hides part of x, so a low norm is valid

    def error(self, states: Tensor) -> float:
        """Return the median of `errors`."""
        return float(self.errors(states).median())


@dataclass(frozen=True)
class Head:
    """The layers that follow a model's blocks, on the CPU."""

    lm_head: LMHead
    input_scale: float  # multiplies the decoder's output before the lm_head
    norm: FinalNorm | None  # None if the final norm is not recognised
    embeddings: Tensor | None
    padding: tuple[Tensor, Tensor] | None  # with the embeddings: their rows past the vocabulary, and the lm_head's


def read_head(source: ModelSource, vocab_size: int, *, with_embeddings: bool) -> Head:
    """Read the lm_head, the final norm and optionally the embeddings. Only the shards that hold them are fetched."""
    if source.adapter_base:
        raise InputError(f"{source.name} is an adapter. For an engine, merge it with peft's merge_and_unload first.")
    model = source.without_weights(torch.float32)
    checkpoint, layer, table = _Checkpoint(source, model), lm_head_layer(model), model.get_input_embeddings()
    is_tied = layer.weight is table.weight and not checkpoint.has(layer, "weight")
    whole = checkpoint.read(table if is_tied else layer, "weight")
    weight, embeddings, padding = whole[:vocab_size], None, None
    bias = None if layer.bias is None else checkpoint.read(layer, "bias", vocab_size)
    if with_embeddings:
        rows = whole if is_tied else checkpoint.read(table, "weight")
        embeddings = weight if is_tied else rows[:vocab_size]
        padding = rows[vocab_size:].clone(), whole[vocab_size:].clone()  # a view would keep the whole matrix
    norm = _final_norm(model, checkpoint, layer.in_features)
    with explain_model_errors(source.name, "have its logits rebuilt from an engine's states"):
        input_scale, scale, softcap = _around_lm_head(model, layer, vocab_size)
    return Head(LMHead(weight, bias, scale, softcap), input_scale, norm, embeddings, padding)


def scale_and_softcap(lm_head: nn.Module, forward: Callable[[], Tensor]) -> tuple[float, float | None]:
    """Find the scale and the soft cap that a model applies to its lm_head's output. `forward` returns its logits.

    A hook writes a tiny and a huge value into the lm_head's output. A scale multiplies both equally, whereas a soft cap
    clips only the huge value.
    """
    tiny, huge = 2.0**-20, 2.0**40

    def plant(_: nn.Module, __: object, output: Tensor) -> Tensor:
        planted = torch.zeros_like(output, dtype=torch.float32)
        planted[..., 0], planted[..., 1] = tiny, huge
        return planted

    with lm_head.register_forward_hook(plant):
        from_tiny, from_huge = forward()[0, -1, :2].tolist()
    if from_huge / huge < 0.5 * from_tiny / tiny:
        return float(f"{from_tiny / tiny:.6g}"), from_huge
    return from_huge / huge, None


class _Checkpoint:
    """Reads individual weights of a model, whose names in the checkpoint may differ from those of its modules."""

    def __init__(self, source: ModelSource, model: Model) -> None:
        self._source, self._model = source, model
        self._prefixes = {module: name for name, module in model.named_modules()}
        self._readers = source.weight_readers()
        self._stored_names = {self._short(name): name for name in self._readers}

    def has(self, module: nn.Module, name: str) -> bool:
        return self._stored_name(module, name) is not None

    def read(self, module: nn.Module, name: str, rows: int | None = None) -> Tensor:
        stored = self._stored_name(module, name)
        weight = stored and self._readers[stored]()
        if not isinstance(weight, Tensor) or weight.dtype not in _FLOATS or weight.shape != getattr(module, name).shape:
            raise InputError(
                f"{self._source.name} does not have {self._prefixes[module]}.{name} as plain floats in a safetensors "
                "file. It is needed to compute logits from an engine's states. Use a checkpoint that leaves "
                "it unquantised."
            )
        return weight[:rows]

    def _stored_name(self, module: nn.Module, name: str) -> str | None:
        own = f"{self._prefixes[module]}.{name}"
        names = [own, *revert_weight_conversion(self._model, {own: getattr(module, name).detach()})]
        return next(filter(None, (self._stored_names.get(self._short(each)) for each in names)), None)

    def _short(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in (*_WRAPPERS, self._model.base_model_prefix))


@torch.no_grad()
def _final_norm(model: Model, checkpoint: _Checkpoint, width: int) -> FinalNorm | None:
    children = dict(model.get_decoder().named_children())
    norm = next((children[name] for name in _FINAL_NORMS if name in children), None)
    shapes = {name: weight.shape for name, weight in norm.state_dict().items()} if norm else {}
    if norm is None or set(shapes.values()) != {(width,)} or not all(checkpoint.has(norm, name) for name in shapes):
        return None
    norm.load_state_dict({name: checkpoint.read(norm, name).float() for name in shapes}, assign=True)
    signs = 1 - 2.0 * (torch.arange(width) % 2)  # a row with a mean of 0 and a mean square of 1
    shift, at_signs = norm(torch.stack([0 * signs, 2**10 * signs]))
    return FinalNorm((at_signs - shift) * signs, shift)


class _DecoderOutput:
    """A stub for a decoder's output. It holds the hidden states, and every other attribute is None."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _: str) -> None:
        return None


@torch.no_grad()
def _around_lm_head(model: Model, layer: Any, vocab_size: int) -> tuple[float, float, float | None]:
    """Return the scale before the lm_head, and the scale and soft cap after it. The model is unusable afterwards."""
    generator = torch.Generator().manual_seed(0)
    states, raw_logits = (torch.randn(1, 2, size, generator=generator) for size in layer.weight.shape[::-1])
    entered: list[Tensor] = []

    def project(inputs: Tensor) -> Tensor:
        entered.append(inputs)
        return raw_logits.clone()

    def forward() -> Tensor:
        logits: Tensor = model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False).logits
        return logits

    for part in {model.base_model, model.get_decoder()} - {model}:
        part.forward = lambda *_, **__: _DecoderOutput(states.clone())
    layer.forward, layer.weight = project, nn.Parameter(torch.zeros(()).expand(layer.weight.shape))
    scale, softcap = scale_and_softcap(layer, forward)
    logits, input_scale = forward()[0, :, :vocab_size], float(f"{entered[-1].norm() / states.norm():.6g}")
    rebuilt = LMHead(layer.weight, None, scale, softcap).to_logits_(raw_logits[0, :, :vocab_size].clone())
    if not (entered[-1].allclose(input_scale * states, 1e-3) and logits.allclose(rebuilt, 1e-3, 1e-5)):
        raise ValueError("only a scale before the lm_head, and a scale and a soft cap after it, are supported")
    return input_scale, scale, softcap
