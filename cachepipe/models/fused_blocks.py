"""Replace a model's norms, RoPE and gated MLPs with fused kernels, and keep its residual stream in the compute dtype.

There is no list of supported architectures. A module is replaced only if its own code matches a kernel's reference
implementation on random CPU inputs. Other modules, the model's classes and its weights are left unchanged.
"""

import copy
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from cachepipe.errors import first_line
from cachepipe.kernels import guard
from cachepipe.kernels.blocks import FALLBACK, Activation, BlockOps, liger_works
from cachepipe.models.comparing import TOLERANCES, logit_error
from cachepipe.models.devices import forward_name
from cachepipe.models.failures import UNSUPPORTED_INPUT_ERRORS
from cachepipe.models.loading import Model

log = logging.getLogger(__name__)
_PLAIN = BlockOps()
_ROPE = "apply_rotary_pos_emb"  # the global function that attention layers call
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class _Swap(NamedTuple):
    """An attribute of a module, and its value while the model is fused."""

    module: nn.Module
    attribute: str
    value: Any


class FusedBlocks:
    """Switches a model between its own code and `ops`, and is initially off. `dtype` is the compute dtype."""

    def __init__(self, model: Model, ops: BlockOps, dtype: torch.dtype) -> None:
        self.counts: Counter[str] = Counter()  # the number of replaced modules of each kind
        self._swaps: list[_Swap] = []
        self._replaced: list[dict[str, Any]] | None = None
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kind, find in (("norms", _fused_norm), ("rotations", _fused_rope), ("MLPs", _fused_mlp)):
                for module in model.modules():
                    if forward := find(module, ops):
                        self.counts[kind] += 1
                        self._swaps.append(_Swap(module, forward_name(module), forward))
        if self.counts["norms"] and dtype != torch.float32:  # autocast would make any other norm return fp32
            self._swaps += _half_precision_swaps(model, dtype)

    @property
    def active(self) -> bool:
        return self._replaced is not None

    def switch(self, active: bool) -> None:
        """Turn the fused code on or off. Leave it on for the backward pass, where checkpointing reruns the blocks."""
        if active and self._replaced is None:
            self._replaced = []
            for module, attribute, value in self._swaps:
                own = vars(module)
                self._replaced.append({attribute: own[attribute]} if attribute in own else {})
                own[attribute] = value
        elif not active and self._replaced is not None:
            for (module, attribute, _), replaced in zip(self._swaps, self._replaced, strict=True):
                del vars(module)[attribute]
                vars(module).update(replaced)
            self._replaced = None


@torch.no_grad()
def switch_on_checked(
    switch: Callable[[bool], None], run: Callable[[], Tensor], name: str, device: torch.device, dtype: torch.dtype
) -> bool:
    """Enable Liger's kernels if they work on the device and leave the outputs [T, H] of `run` unchanged.

    Returns whether the kernels are enabled. The model runs twice even if the kernels do not work, because all ranks
    must run the same forward passes under FSDP.
    """
    plain = run()

    def check() -> None:
        if (error := logit_error(run(), plain)) > TOLERANCES["tf32" if dtype == torch.float32 else "bf16"]:
            raise AssertionError(f"{name} has a relative error of {error:.2g}")

    switch(works := liger_works(device, dtype))
    switch(works := guard.passes(check, device, fallback=FALLBACK, needs="") and works)
    return works


def _half_precision_swaps(model: Model, dtype: torch.dtype) -> Iterator[_Swap]:
    """Yield swaps that keep the residual stream in `dtype`.

    With fp32 weights under autocast, the stream would be fp32, and every projection would have to cast it.
    """
    embeddings = model.get_input_embeddings()
    if embeddings.weight.dtype == torch.float32:
        own = getattr(embeddings, name := forward_name(embeddings))
        yield _Swap(embeddings, name, lambda *args, **kwargs: own(*args, **kwargs).to(dtype))

    # peft would cast an adapter's input to fp32, only for autocast to cast it back.
    for module in model.modules() if any(weight.requires_grad for weight in model.parameters()) else ():
        if hasattr(module, "cast_input_dtype_enabled"):
            yield _Swap(module, "cast_input_dtype_enabled", False)


def _fused_norm(module: Any, ops: BlockOps) -> Callable[[Tensor], Tensor] | None:
    """Return a fused `forward` if the module is an RMSNorm with a gain of weight or, as in Gemma, 1 + weight."""
    weights, eps = dict(module.named_parameters()), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if list(weights) != ["weight"] or weights["weight"].ndim != 1 or not isinstance(eps, float):
        return None
    width = len(weights["weight"])
    weight, states = _random(width), (_random(1, 2, width) + 1) * torch.tensor([[1.0], [eps**0.5]])

    def own(states: Tensor) -> Tensor:
        return _run_with(module, states, _parameters={"weight": weight.to(states.dtype)})

    def matches(offset: float) -> bool:
        keeps_dtype = own(states.bfloat16()).dtype == torch.bfloat16
        return keeps_dtype and _same(own(states), _PLAIN.rms_norm(states, weight, eps, offset))

    def forward(offset: float, states: Tensor) -> Tensor:
        return ops.rms_norm(states, module.weight, eps, offset)

    return next((partial(forward, offset) for offset in (0.0, 1.0) if _holds(partial(matches, offset), module)), None)


def _fused_mlp(module: Any, ops: BlockOps) -> Callable[[Tensor], Tensor] | None:
    """Return a fused `forward` if the module is down(activation(gate(x)) * up(x)), and nothing more."""
    if not module._modules.keys() >= set(_PROJECTIONS):
        return None
    if any(not name.startswith(_PROJECTIONS) for name, _ in module.named_parameters()):
        return None
    # Large values reveal clamps.
    gate, up = values = _random(2, 1, 4, 64) * torch.tensor([[0.1], [1.0], [10.0], [1000.0]])
    stand_ins = {"gate_proj": lambda both: both[0], "up_proj": lambda both: both[1], "down_proj": lambda each: each}

    def matches(activation: Activation) -> bool:
        own = _run_with(module, values.clone(), _modules=module._modules | stand_ins)
        return _same(own, _PLAIN.gated(gate, up, activation))

    def forward(activation: Activation, states: Tensor) -> Tensor:
        output: Tensor = module.down_proj(ops.gated(module.gate_proj(states), module.up_proj(states), activation))
        return output

    found = (each for each in get_args(Activation) if _holds(partial(matches, each), module))
    return next((partial(forward, activation) for activation in found), None)


def _fused_rope(module: nn.Module, ops: BlockOps) -> Callable[..., Any] | None:
    """Return a fused `forward` if the module calls a RoPE function that is equivalent to Llama's.

    The function is a global of the model's file, so it is replaced only while this module runs.
    """
    function = inspect.unwrap(type(module).forward)
    if _ROPE not in getattr(getattr(function, "__code__", None), "co_names", ()):
        return None
    namespace, own_forward = function.__globals__, getattr(module, forward_name(module))
    if not ((own_rope := namespace.get(_ROPE)) and _rotates_as_llama(own_rope, 16)):
        return None
    may_be_partial = _rotates_as_llama(own_rope, 8)

    def rope(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 4 and not kwargs:
            query, key, cos, sin = args
            is_usual = query.ndim == key.ndim == cos.ndim + 1 == 4 and query.shape[2:] == key.shape[2:]
            if is_usual and (may_be_partial or cos.shape[2] == query.shape[3]) and not cos.requires_grad:
                return _rope_by_heads(ops, query, key, cos, sin)
        return own_rope(*args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        namespace[_ROPE] = rope
        try:
            return own_forward(*args, **kwargs)
        finally:
            namespace[_ROPE] = own_rope

    return forward


def _rope_by_heads(ops: BlockOps, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Apply `ops.rope` to [B, heads, T, d] tensors. `cos` and `sin` are [B or 1, T, 2R], with each angle twice."""
    batch, _, tokens, _ = query.shape
    cos, sin = (each[..., : each.shape[2] // 2].expand(batch, tokens, -1).flatten(0, 1) for each in (cos, sin))
    rotated = ops.rope([each.transpose(1, 2).flatten(0, 1) for each in (query, key)], cos, sin)
    return tuple(each.unflatten(0, (batch, tokens)).transpose(1, 2) for each in rotated)


@cache
def _rotates_as_llama(rope: Callable[..., Any], rotated_channels: int) -> bool:
    """Return whether `rope` matches Llama's RoPE on the first `rotated_channels` of 16-channel heads."""
    query, key = _random(2, 5, 3, 16).split([3, 2], 1)
    angles = _random(2, 3, rotated_channels // 2).repeat(1, 1, 2)

    def matches() -> bool:
        expected = _rope_by_heads(_PLAIN, query, key, angles.cos(), angles.sin())
        found = rope(query.clone(), key.clone(), angles.cos(), angles.sin())
        return all(_same(*pair) for pair in zip(found, expected, strict=True))

    return _holds(matches, rope)


def _run_with(module: nn.Module, states: Tensor, **attributes: Any) -> Tensor:
    """Run a module's code with stand-ins for its weights, which may be sharded, offloaded or not yet loaded."""
    if len(inspect.signature(type(module).forward).parameters) != 2:
        raise TypeError("it takes more than the states")
    stand_in = copy.copy(module)
    vars(stand_in).update(attributes)
    output: Tensor = type(module).forward(stand_in, states)
    return output


def _holds(matches: Callable[[], bool], part: object) -> bool:
    """Return `matches()`, or False if the part rejects the test inputs and so is not the layer being looked for."""
    try:
        return matches()
    except UNSUPPORTED_INPUT_ERRORS as error:
        log.debug("%s is not fused: %s", type(part).__name__, first_line(error))
        return False


def _same(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
