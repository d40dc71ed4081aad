"""Run a transformers model on documents up to its lm_head, without computing logits."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cachepipe.core.prefixes import Ids, PrefixTree, TokenCounts
from cachepipe.core.targets import LMHead
from cachepipe.core.tensors import autocast_dtype, move
from cachepipe.errors import InputError, first_line
from cachepipe.kernels.blocks import DEVICE_TYPES, LigerOps
from cachepipe.models import attention
from cachepipe.models.devices import is_out_of_memory
from cachepipe.models.fused_blocks import FusedBlocks, switch_on_checked
from cachepipe.models.head import scale_and_softcap
from cachepipe.models.introspection import (
    block_input,
    block_output,
    blocks,
    layer_widths,
    lm_head_layer,
    position_limit,
    require_positions,
    text_config,
)
from cachepipe.models.loading import Model
from cachepipe.models.packing import Packing, fitting_documents
from cachepipe.models.prefix_cache import KEPT_BYTES, PrefixCache
from cachepipe.models.quantization.layers import unrounded_inputs

log = logging.getLogger(__name__)
# How the documents of a batch are laid out. Every layout except `padded` packs them into one sequence. To keep them
# from attending to each other, `varlen` uses torch's variable-length kernel, `per_document` makes one attention call
# per document, and `flash` uses the model's own flash attention kernel.
Layout = Literal["varlen", "per_document", "flash", "padded"]
_OUR_ATTENTION = ("varlen", "per_document")


class Backbone:
    """A causal language model without its lm_head: documents go in, and hidden states come out.

    Call `probe` once before use, and then optionally `fuse`. Both teachers and students run through this class.
    """

    def __init__(
        self, model: Model, device: torch.device, layout: str = "auto", *, share_prefixes: bool = True
    ) -> None:
        """`layout` is the user's setting: "auto" lets `probe` choose, and "packed" or "padded" forces the choice.

        With `share_prefixes`, a batch computes each prefix once, if `probe` finds that this gives the same states.
        """
        self.model, self.device, self.forced_layout, self._may_share = model, device, layout, share_prefixes
        self.layout: Layout = "padded"
        self.shares_prefixes = False
        self.counts = TokenCounts()  # since the probe
        self._key_bytes = 0  # of one token's keys and values, in all layers
        self.fused: FusedBlocks | None = None
        self._config = text_config(model)
        self._own_attention: str = self._config._attn_implementation
        self._lm_head = lm_head_layer(model)
        self._position_limit = position_limit(model)
        self._dynamic_ropes = [each for each in model.modules() if "dynamic" in str(getattr(each, "rope_type", ""))]
        self._scale: float = 1.0
        self._softcap: float | None = None
        # On Hopper, torch prefers cuDNN attention, which builds a plan for each new shape. Our sequence lengths vary.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def lm_head(self) -> LMHead:
        """Return the model's lm_head. Call this again for each batch, since FSDP swaps the parameters."""
        with align_module_device(self._lm_head, self.device if self._lm_head.weight.is_meta else None):
            return LMHead(self._lm_head.weight, self._lm_head.bias, self._scale, self._softcap)

    def run(
        self,
        documents: Sequence[Tensor],
        hidden_layers: Iterable[str] = (),
        *,
        positions: Tensor | None = None,
        kept: PrefixCache | None = None,
    ) -> dict[str, Tensor]:
        """Run the model on token ids, and return the concatenated hidden states [tokens, H] of all documents.

        The result has one entry for each of `hidden_layers`, and the entry `final`, which is the lm_head's input. With
        `positions`, on the CPU, only those of the concatenated tokens are returned. `kept` is from `prefix_cache`.
        """
        if self.layout != "padded":
            return self.run_packed(self.pack(documents, kept), hidden_layers, positions=positions)
        return self.run_padded(documents, hidden_layers, positions=positions)

    def run_padded(
        self,
        documents: Sequence[Tensor],
        hidden_layers: Iterable[str] = (),
        *,
        positions: Tensor | None = None,
        more: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """As `run`, for the `padded` layout. The model gets `more` inputs too, which override our own."""
        lengths = [len(document) for document in documents]
        require_positions(self._position_limit, max(lengths), self.model.name_or_path)
        self.counts.add(sum(lengths), sum(lengths))
        states: dict[str, Tensor] = {}
        with ExitStack() as stack:
            self._hook_layers(stack, states, hidden_layers)
            # Right padding needs no mask, because attention is causal.
            stack.enter_context(attention.one_document_per_row())
            self._forward(**{"input_ids": pad_sequence(list(documents), batch_first=True), **(more or {})})
        rows = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).flatten().nonzero()[:, 0]
        rows = rows if positions is None else rows[positions]
        return {layer: values.flatten(0, 1)[move(rows, values.device)] for layer, values in states.items()}

    def pack(self, documents: Sequence[Tensor], kept: PrefixCache | None = None) -> Packing:
        """Lay out documents for `run_packed`, with each prefix once if the model allows that."""
        longest = max(map(len, documents))
        require_positions(self._position_limit, longest, self.model.name_or_path)
        may_share = self.shares_prefixes and longest <= self._longest_in_batch()
        packing = Packing.shared(documents, kept) if may_share else Packing.separate(documents)
        self.counts.add(sum(map(len, documents)), len(packing.input_ids))
        return packing

    def run_packed(
        self,
        packing: Packing,
        hidden_layers: Iterable[str] = (),
        *,
        positions: Tensor | None = None,
        more: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """As `run_padded`, for any other layout."""
        inputs: dict[str, Any] = {"input_ids": packing.input_ids[None], "position_ids": packing.position_ids[None]}
        states: dict[str, Tensor] = {}
        with ExitStack() as stack:
            self._hook_layers(stack, states, hidden_layers)
            if self.layout in _OUR_ATTENTION:
                eager, varlen = self._own_attention == "eager", self.layout == "varlen"
                stack.enter_context(attention.documents(packing, eager=eager, varlen=varlen))
                # Passing a mask stops transformers from searching `position_ids` for documents, which would sync the
                # GPU.
                inputs["attention_mask"] = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
            else:  # pass the boundaries, or each layer would derive them from the positions with a GPU sync
                starts = torch.tensor([0, *accumulate(packing.lengths)], dtype=torch.int32)
                inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
                inputs |= {"max_length_q": max(packing.lengths), "max_length_k": max(packing.lengths)}
            self._forward(**inputs | dict(more or {}))
        return {layer: packing.of_tokens(values[0], positions) for layer, values in states.items()}

    def prefix_cache(self, hidden_layers: Collection[str] = ()) -> PrefixCache | None:
        """Return an empty cache for calls of `run` with these layers, or None if the model shares no prefixes.

        The cache is valid only while the weights do not change.
        """
        state_bytes = 4 * self._lm_head.in_features * (1 + len(hidden_layers))
        return PrefixCache(KEPT_BYTES // (self._key_bytes + state_bytes)) if self.shares_prefixes else None

    def batches(self, lengths: Sequence[int], budget: int) -> list[list[int]]:
        """Group document indices into batches of at most `budget` tokens, including padding.

        A document that is longer than the budget gets a batch to itself.
        """
        padded = self.layout == "padded"
        limit = self._longest_in_batch()
        groups: list[list[int]] = []
        size = budget
        for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]) if padded else range(len(lengths)):
            length = lengths[index]
            cost = lengths[groups[-1][0]] if padded and groups else length
            if size + cost > budget or max(length, lengths[groups[-1][0]]) > limit:
                groups.append([index])
                size = length
            else:
                groups[-1].append(index)
                size += cost
        return groups

    def prefix_batches(self, documents: Sequence[Ids], loss_tokens: Sequence[int], budget: int) -> list[list[int]]:
        """As `batches`, but put documents with a shared prefix together, and count that prefix as `split` does."""
        lengths, limit = [len(document) for document in documents], self._longest_in_batch()
        short = [index for index, length in enumerate(lengths) if length <= limit and self.shares_prefixes]
        if not any((tree := PrefixTree.of([documents[index] for index in short])).shared):
            return self.batches(lengths, budget)
        alone = [[index] for index, length in enumerate(lengths) if length > limit]
        return [
            [short[index] for index in group] for group in tree.split(budget, [loss_tokens[index] for index in short])
        ] + alone

    def leading_batch(self, documents: Iterable[Ids], budget: int, kept: PrefixCache | None) -> int:
        """Return how many documents from the start fit in a packed batch that reads `kept`. The first always fits."""
        limit = self._longest_in_batch()
        return fitting_documents(takewhile(lambda document: len(document) <= limit, documents), budget, kept)

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """Temporarily give every token a row of its own, for code that hooks into the model's activations."""
        shares, self.shares_prefixes = self.shares_prefixes, False
        try:
            yield
        finally:
            self.shares_prefixes = shares

    @contextmanager
    def in_layout(self, layout: Layout) -> Iterator[None]:
        """Temporarily give the model the attention of another layout. `self.layout` stays, since a loader reads it."""
        before, self._config._attn_implementation = self._config._attn_implementation, self._attention_for(layout)
        try:
            yield
        finally:
            self._config._attn_implementation = before

    @contextmanager
    def plain(self) -> Iterator[None]:
        """Temporarily restore the model's own attention and blocks, for generation, exports and other direct calls."""
        with ExitStack() as stack:
            stack.callback(self._use, self.layout)
            self._use("padded")
            if self.fused and self.fused.active:
                stack.callback(self.fused.switch, active=True)
                self.fused.switch(active=False)
            yield

    def fuse(self) -> None:
        """On a GPU, switch to fused blocks if they give the same hidden states as the model's own code."""
        if self.device.type not in DEVICE_TYPES:
            return
        dtype = autocast_dtype(self.device, self._lm_head.weight.dtype)
        fused, name = FusedBlocks(self.model, LigerOps(), dtype), self.model.name_or_path
        documents = self._random_ids(torch.Generator().manual_seed(0), 48).split([32, 16])
        with unrounded_inputs(self.model):
            works = fused.counts and switch_on_checked(
                fused.switch, lambda: self.run(documents)["final"], name, self.device, dtype
            )
        if works:
            self.fused = fused
            parts = ", ".join(f"{count} {part}" for part, count in fused.counts.items())
            log.info("%s runs with fused kernels: %s.", name, parts)
        self.counts = TokenCounts()

    @torch.no_grad()
    def probe(self, hidden_layers: Iterable[str] = ()) -> None:
        """Run the model on a few random tokens, to find its lm_head's scale and soft cap and its fastest layout.

        Raises InputError if the model is not causal, if its logits cannot be reproduced from its final states, or if
        one of `hidden_layers` cannot be read.
        """
        with unrounded_inputs(self.model):
            self._probe(hidden_layers)

    def _probe(self, hidden_layers: Iterable[str]) -> None:
        generator = torch.Generator().manual_seed(0)
        documents = [self._random_ids(generator, length) for length in (5, 8, 3)]
        self._use("padded")
        self.shares_prefixes = False
        self._scale, self._softcap = scale_and_softcap(
            self._lm_head, lambda: self._forward(input_ids=documents[2][None])
        )
        self.check_lm_head(documents[1])
        self._require_causal(self._random_ids(generator, 2, 16))
        separate = self.run(documents)["final"]
        if self.forced_layout == "auto" and not is_close(
            self.run([documents[0]])["final"], separate[:5], self.tolerance()
        ):
            raise InputError(
                f"{self.model.name_or_path} gives different hidden states for a document in a batch. If the cause is "
                'rounding, set its layout to "packed" or "padded", which skips this check.'
            )
        for layout in self._packed_layouts() if self.forced_layout != "padded" else ():
            self._use(layout)
            if self._packs(documents, separate):
                break
            self._use("padded")
        states = self.run(documents[:1], hidden_layers)
        for layer, width in layer_widths(self.model, hidden_layers, role="model").items():
            if states[layer].shape != (len(documents[0]), width):
                raise InputError(
                    f"At layer {layer}, {self.model.name_or_path} does not have one state for each token. Use final."
                )
        self._report_layout()
        if self._may_share:
            self.shares_prefixes = self.layout in _OUR_ATTENTION and self._shares(generator)
            if not self.shares_prefixes:
                log.info("%s cannot share prefixes, so every document is computed whole.", self.model.name_or_path)
        self.counts = TokenCounts()

    def _known_ids(self) -> int:
        return min(self._lm_head.out_features, int(self.model.get_input_embeddings().weight.shape[0]))

    def _random_ids(self, generator: torch.Generator, *shape: int) -> Tensor:
        return torch.randint(self._known_ids(), shape, generator=generator)

    def _require_causal(self, texts: Tensor) -> None:
        """Check that two texts [2, T] with a shared prefix get the same states on that prefix.

        The texts have the same length, so rounding affects both equally.
        """
        texts[1, :5] = texts[0, :5]
        first, second = (self.run([text])["final"][:5] for text in texts)
        if not is_close(first, second, self.tolerance()):
            raise InputError(f"{self.model.name_or_path} attends to future tokens. Give a causal language model.")

    def _report_layout(self) -> None:
        """Raise if the requested layout cannot work, and log a message if a slow layout is used."""
        name, on_gpu = self.model.name_or_path, self.device.type == "cuda"
        if self.layout == "padded" and self.forced_layout == "packed":
            raise InputError(f'{name} cannot keep packed documents apart. Remove layout = "packed".')
        if self.layout == "padded" and self.forced_layout == "auto":
            level = logging.WARNING if on_gpu else logging.INFO
            log.log(level, "%s cannot keep packed documents apart, so its batches are padded.", name)
        if self.layout == "per_document" and "varlen" in self._packed_layouts():
            log.warning("Variable-length attention failed its check here, so attention runs per document.")
        if self._own_attention == "eager":
            advice = "If the model supports flash attention, choose it with the attention setting."
            log.log(
                logging.WARNING if on_gpu else logging.INFO,
                "%s runs with eager attention, which is slow. %s",
                name,
                advice,
            )

    @torch.no_grad()
    def check_lm_head(self, input_ids: Tensor) -> None:
        """Raise InputError unless `lm_head()` reproduces the model's own logits from its final hidden states."""
        entered: list[Tensor] = []
        with self.plain(), self._lm_head.register_forward_pre_hook(lambda _, args: entered.append(args[0])):
            live = self._forward(input_ids=input_ids[None])[0]
        rebuilt = self.lm_head().logits(entered[0][0])[:, : live.shape[1]] if entered else None
        if rebuilt is None or not is_close(rebuilt, live.to(rebuilt.device), self.tolerance()):
            raise InputError(
                f"{self.model.name_or_path} changes its logits in a way that cachepipe cannot reproduce: only a bias, "
                "a scale and a soft cap are supported."
            )

    def reset_rope(self) -> None:
        """Restore the original frequencies of dynamic rotary embeddings.

        transformers keeps the frequencies of the longest input so far, so a document's states would otherwise depend on
        earlier documents. Multimodal RoPE likewise keeps the offsets of the last images.
        """
        if getattr(self.model.base_model, "rope_deltas", None) is not None:
            self.model.base_model.rope_deltas = None
        for rotary in self._dynamic_ropes:
            for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
                prefix = name.removesuffix("max_seq_len_cached")  # the layer type, if each type has its own RoPE
                if (original := getattr(rotary, f"{prefix}original_inv_freq", None)) is not None:
                    setattr(rotary, name, rotary.original_max_seq_len)
                    rotary.register_buffer(f"{prefix}inv_freq", original.clone(), persistent=False)

    def _forward(self, **inputs: Any) -> Tensor:
        self.reset_rope()
        moved = {key: move(value, self.device) if torch.is_tensor(value) else value for key, value in inputs.items()}
        logits: Tensor = self.model(**moved, use_cache=False).logits
        return logits

    def _use(self, layout: Layout) -> None:
        self.layout = layout
        self._config._attn_implementation = self._attention_for(layout)

    def _attention_for(self, layout: Layout) -> str:
        return attention.PER_DOCUMENT if layout in _OUR_ATTENTION else self._own_attention

    def _hook_layers(self, stack: ExitStack, states: dict[str, Tensor], hidden_layers: Iterable[str]) -> None:
        """Add hooks that put each layer's output into `states`, until `stack` closes."""

        def keep_final(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            states["final"] = args[0]
            return (args[0][:1, :1].detach(),)  # run the lm_head on only one position

        def keep_embed(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
            states["embed"] = block_input(args, kwargs).clone()

        def keep_output(layer: str) -> Callable[..., None]:
            # Cloned, since some models add to the residual stream in place.
            return lambda _, __, output: states.update({layer: block_output(output).clone()})

        stack.enter_context(self._lm_head.register_forward_pre_hook(keep_final))
        for layer in hidden_layers:
            if layer == "embed":
                stack.enter_context(blocks(self.model)[0].register_forward_pre_hook(keep_embed, with_kwargs=True))
            elif layer != "final":
                stack.enter_context(blocks(self.model)[int(layer)].register_forward_hook(keep_output(layer)))

    def _packed_layouts(self) -> list[Layout]:
        """List the packed layouts that may work for this model, fastest first."""
        if getattr(self._config, "attention_chunk_size", None):
            return []  # such models scale queries by their packed position, which a short probe cannot detect
        if "flash" in self._own_attention:
            return ["flash"]
        if self._own_attention == "sdpa" and self.device.type == "cuda" and self._half_precision():
            return ["varlen", "per_document"]
        return ["per_document"] if self._own_attention in ("sdpa", "eager") else []

    def _packs(self, documents: list[Tensor], separate: Tensor) -> bool:
        """Check that the current layout gives the states `separate`, and that no document attends to another.

        To detect a leak between documents, the first document's embeddings are set to NaN. Even the smallest leak then
        makes the other documents' states NaN, at any precision.
        """

        def poison(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return torch.cat([output[:, : len(documents[0])] * math.nan, output[:, len(documents[0]) :]], 1)

        with self.trying(f"use the {self.layout} layout"):
            if self.forced_layout != "auto" or is_close(self.run(documents)["final"], separate, self.tolerance()):
                with self.model.get_input_embeddings().register_forward_hook(poison):
                    return bool(self.run(documents)["final"][len(documents[0]) :].isfinite().all())
        return False

    def _shares(self, generator: torch.Generator) -> bool:
        """Check that computing a prefix once gives the states of separate documents.

        Each document has one token after the prefix, since a model that reads the previous row goes wrong there first.
        As in `_packs`, NaN in one of those rows shows any leak into the others.
        """
        prefix, ends = self._random_ids(generator, 12), self._random_ids(generator, 1) + torch.arange(6)
        documents = [torch.cat([prefix, end[None] % self._known_ids()]) for end in ends]
        if len(documents[0]) > self.widest_batch():
            return False
        packing, last, sizes = Packing.shared(documents), 13 * torch.arange(1, 7) - 1, list[int]()
        measured = replace(packing, on_keys=lambda key, value, _: sizes.append(key[0].nbytes + value[0].nbytes))

        def poison(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return torch.cat([output[:, :13], output[:, 13:14] * math.nan, output[:, 14:]], 1)  # the second document

        with self.trying("share prefixes"):
            found = self.run_packed(measured, positions=last)["final"]
            self._key_bytes = sum(sizes)
            separate = self.run_packed(Packing.separate(documents), positions=last)["final"]
            if sizes and is_close(found, separate, self.tolerance()):
                with self.model.get_input_embeddings().register_forward_hook(poison):
                    return int(self.run_packed(packing, positions=last)["final"].isfinite().all(1).sum()) >= 5
        return False

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Log an error from a kernel that cannot run here, or from a model that builds its own masks, and go on."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.info("%s cannot %s: %s", self.model.name_or_path, what, first_line(error))

    def widest_batch(self) -> float:
        """Return the maximum sequence length of a batch in which the texts do not affect each other."""
        positions, is_hard = self._position_limit
        return min(self._longest_in_batch(), positions if positions and is_hard else math.inf)

    def _longest_in_batch(self) -> float:
        """Return the maximum length of a document that may share a batch.

        Past this length, some rotary embeddings change their frequencies for the whole batch.
        """
        rope = getattr(self._config, "rope_parameters", None) or {}
        limits = [math.inf]
        for each in (rope, *rope.values()):  # a model may have separate parameters for each layer type
            if isinstance(each, dict) and each.get("rope_type") in ("longrope", "dynamic"):
                limits += [self._config.max_position_embeddings, each.get("original_max_position_embeddings", math.inf)]
        return min(limits)

    def _half_precision(self) -> bool:
        return self._lm_head.weight.dtype != torch.float32 or torch.is_autocast_enabled(self.device.type)

    def tolerance(self) -> float:
        return 0.1 if self._half_precision() else 0.02 if self.device.type == "cuda" else 1e-3  # a GPU may use TF32


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compare states [N, H] by their median relative error, since rounding routes a few tokens to other experts.

    NaN counts as close, because the run reports it later with the name of the document.
    """
    if found.shape != expected.shape:
        return False
    errors = (found - expected).float().norm(dim=1) / expected.float().norm(dim=1).clamp(min=1e-30)
    return not errors.median() > tolerance
