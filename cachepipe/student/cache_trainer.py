"""`CacheTrainer`: a `transformers.Trainer` that learns from a cache, with the fused loss."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset
from transformers import Trainer

from cachepipe.cache.assets import cached_tokenizer, read_tokenizer
from cachepipe.cache.ledger import Ledger
from cachepipe.cache.reader import Cache, CacheSplit
from cachepipe.config.recipe import merge_recipe
from cachepipe.core.divergences import DivergenceName
from cachepipe.core.documents import Split
from cachepipe.errors import InputError
from cachepipe.models.generation import eos_token_ids
from cachepipe.models.introspection import position_limit, require_positions
from cachepipe.models.loading import load_tokenizer
from cachepipe.models.saving import complete_folder, save_tokenizer_files
from cachepipe.models.vocabulary import require_same_ids
from cachepipe.student.chat import adopt_chat_format, cached_chat_format, drop_inner_stops_
from cachepipe.student.lm_head_loss import IGNORED, LMHeadLoss, collate, unevaluated_collator
from cachepipe.student.loss_spec import refuse_loose_bounds, resolve_cached_loss, with_tail_defaults
from cachepipe.student.provenance import trainer_lineage
from cachepipe.training.data.sampler import no_training_documents

log = logging.getLogger(__name__)
_LOSS_KEYS = ("divergence", "ce_weight", "temperature", "beta", "skew", "control_variate", "tail_weight")
_SETTINGS = (*(f"loss.{name}" for name in _LOSS_KEYS), "student.chat_template")
_NEED_LOGITS = ("compute_metrics", "compute_loss_func", "preprocess_logits_for_metrics")


class CacheTrainer(Trainer):
    """A `transformers.Trainer` whose loss is that of `cachepipe train`: a mean over all loss tokens of a step.

    `train_dataset` is a `Cache`, of which the train split is used. Its held-out documents are the default
    `eval_dataset`. Any other data set of `Document`s is used whole, except that a document or a prompt that is in
    `eval_dataset` is not learned.

    `loss`, `ce_weight` and `temperature` are the flags of `train`, and `settings` takes other keys of `[loss]` and
    `student.chat_template`. All else goes to `Trainer`.

    As in `train`, the student takes on the chat format that it learns. The constructor puts the template on the
    tokenizer and the stop tokens in the model's generation config, and `save_model` writes both.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        loss: DivergenceName | None = None,
        ce_weight: float | None = None,
        temperature: float | None = None,
        settings: Mapping[str, Any] | None = None,
        **trainer_arguments: Any,
    ) -> None:
        for name in (*_NEED_LOGITS, "data_collator"):
            if trainer_arguments.pop(name, None) is not None:
                raise InputError(f"CacheTrainer makes its own batches and loss, and no logits. Leave {name} out.")
        if key := next((key for key in settings or {} if key not in _SETTINGS), None):
            raise InputError(f"CacheTrainer does not use {key}. Its settings are {', '.join(_SETTINGS)}.")
        flags = {"loss.divergence": loss, "loss.ce_weight": ce_weight, "loss.temperature": temperature}
        recipe = merge_recipe(None, {key: value for key, value in flags.items() if value is not None}, settings or {})
        train_split = _split(train_dataset, "train")
        if eval_dataset is None and isinstance(train_dataset, Cache):
            eval_dataset = CacheSplit(train_dataset.ledger, "eval") or None
        datasets = {"train_dataset": train_split, "eval_dataset": _split(eval_dataset, "eval")}
        super().__init__(model, args, data_collator=collate, **datasets, **trainer_arguments)
        self._refuse_arguments()
        self.model_accepts_loss_kwargs = True  # so that `Trainer` counts a step's loss tokens, and divides by nothing

        if train_split is not None and not any(_ledgers(train_split)):
            log.warning(
                "These documents' cache is not known, so nothing checks that the model has its token ids, and the "
                "student gets no chat template or stop tokens from it. Give a Cache, or a Subset of one."
            )
        if isinstance(train_split, CacheSplit):
            ledger = train_split.ledger
            refuse_loose_bounds([ledger.plan.identity], [ledger.store.location], recipe.loss)
            resolve_cached_loss([ledger], recipe.loss)
            epochs = int(self.args.num_train_epochs) if self.args.max_steps <= 0 else None
            recipe = with_tail_defaults(recipe, [ledger], epochs)
        self._student_tokenizer = self._checked_tokenizer(_distinct_ledgers(datasets))
        self._turn_end_ids: list[int] = []
        self._lineage = trainer_lineage(self.model, _distinct_ledgers(train_split))
        if trained := _distinct_ledgers(train_split):
            self._adopt_chat_format(trained, keep_own=recipe.student.chat_template == "own")
        self._lm_head_loss = LMHeadLoss(recipe.loss)
        self._eval_sums: list[Tensor] = []

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the batch's share of the step's mean loss. The model's logits are never computed, or returned."""
        total = self._lm_head_loss(model, self._lm_head(), inputs, by_document=False).sum()
        if num_items_in_batch is None:
            loss = total / inputs["labels"].ne(IGNORED).sum().clamp(min=1)
        else:  # the number of ranks undoes their averaging of the gradients
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = total * ranks / num_items_in_batch.clamp(min=1).to(total.device)
        return (loss, {"loss": loss}) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        """Record each document's summed loss and its number of loss tokens, for `evaluation_loop`."""
        inputs = self._prepare_inputs(inputs)
        with self.compute_loss_context_manager():
            losses = self._lm_head_loss(model, self._lm_head(), inputs, by_document=True)
        sums = torch.stack([losses.to(self.args.device), inputs["labels"].ne(IGNORED).sum(1)], 1)
        self._eval_sums.append(self.accelerator.gather_for_metrics(sums).cpu().double().sum(0))
        return None, None, None

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """Give `eval_loss` as a mean over loss tokens. `Trainer`'s mean over batches would depend on their size."""
        self._eval_sums = [torch.zeros(2, dtype=torch.float64)]
        output = super().evaluation_loop(*arguments, **keywords)
        if self.model_wrapped is self.model and not (self.is_in_train or self.is_fsdp_enabled):
            # With this mark, a later `train` would not wrap the model for DDP, and each rank would train on its own.
            vars(self.model).pop("_is_accelerate_prepared", None)
        total, tokens = torch.stack(self._eval_sums).sum(0)
        name = f"{keywords.get('metric_key_prefix', 'eval')}_loss"
        return output._replace(metrics={name: float(total / tokens), **(output.metrics or {})})

    def get_train_dataloader(self) -> Any:
        if self.eval_dataset is None or self.train_dataset is None or self._are_split_by_prompt():
            return super().get_train_dataloader()
        self.data_collator = unevaluated_collator(self.train_dataset, self.eval_dataset)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collate

    def _are_split_by_prompt(self) -> bool:
        """Return whether the data sets are the two splits of one cache that keeps each prompt on one side."""
        splits = self.train_dataset, self.eval_dataset
        if not all(isinstance(each, CacheSplit) for each in splits):
            return False
        plan, *others = (ledger.plan for ledger in _distinct_ledgers(dict(enumerate(splits))))
        return not others and plan.provenance.get("split") == "prompt"

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        is_name = isinstance(eval_dataset, str)  # of one in a dict of them
        return super().get_eval_dataloader(eval_dataset if is_name else _split(eval_dataset, "eval"))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter, with the tokenizer and the stop tokens that `train` would give it."""
        super().save_model(output_dir, _internal_call=True)  # the folder must be complete before it is pushed
        folder = Path(output_dir or self.args.output_dir or "")
        if self.args.should_save and self._student_tokenizer is not None:
            model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
            self._lineage.write(folder)
            if (folder / "config.json").exists():
                complete_folder(folder, model, self._student_tokenizer, self._turn_end_ids)
            else:
                save_tokenizer_files(self._student_tokenizer, folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _adopt_chat_format(self, ledgers: Sequence[Ledger], *, keep_own: bool) -> None:
        """Give the tokenizer and the model the caches' chat format. A model without a tokenizer gets the cache's."""
        if self._student_tokenizer is None:
            self._student_tokenizer = cached_tokenizer(ledgers[0])
        tokenizer, config = self._student_tokenizer, getattr(self.model, "generation_config", None)
        formats = [cached_chat_format(ledger, tokenizer) for ledger in ledgers]
        self._turn_end_ids = adopt_chat_format(tokenizer, formats, keep_own=keep_own)
        if self._turn_end_ids and config is not None:
            drop_inner_stops_(config, tokenizer, self._turn_end_ids)
            config.eos_token_id = eos_token_ids(config, tokenizer, self._turn_end_ids)
            config._from_model_config = False  # or loaders would take the ids of config.json instead

    def _lm_head(self) -> nn.Linear:
        layer = self.accelerator.unwrap_model(self.model).get_output_embeddings()
        if not isinstance(layer, nn.Linear):
            raise InputError(
                "The fused loss needs the lm_head as a plain linear layer. Leave it out of an adapter's modules. To "
                "train it whole, call its requires_grad_(True), and save the merged model."
            )
        return layer

    def _refuse_arguments(self) -> None:
        if self.args.label_smoothing_factor:
            raise InputError("The teacher's targets take the place of label_smoothing_factor. Leave it out.")
        if getattr(self.args, "train_sampling_strategy", None) in ("group_by_length", "batch_rebalance"):
            raise InputError(
                "CacheTrainer cannot batch by length. Leave train_sampling_strategy out, or use `train`, which packs."
            )
        if self.args.n_gpu > 1:
            raise InputError("For several GPUs, start the script with torchrun. CacheTrainer has no DataParallel.")
        if getattr(self.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
            raise InputError("CacheTrainer needs whole documents and a whole lm_head, so use data parallelism alone.")

    def _checked_tokenizer(self, ledgers: Sequence[Ledger]) -> Any:
        """Return the model's tokenizer, or None. Refuses a model whose ids mean other tokens than the caches'."""
        name = getattr(self.model, "name_or_path", "")
        tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
        if tokenizer is None and name and ledgers:
            with suppress(InputError):
                tokenizer = load_tokenizer(name, role="student")
        if ledgers and (tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder)):
            log.warning("Give processing_class=tokenizer, or nothing checks that the model has the cache's token ids.")
            tokenizer = None
        for ledger in ledgers:
            ledger.refuse_images("CacheTrainer", "Use `cachepipe train`.")
            identity, counts, name = ledger.plan.identity, ledger.require_manifest().counts, name or "The model"
            require_positions(position_limit(self.model), counts.longest_document, name)
            if tokenizer is None:
                continue
            cached, size = read_tokenizer(ledger).get_vocab(), identity.targets.vocab_size
            require_same_ids(cached, tokenizer.get_vocab(), vocab_size=size, name=name, role="student")
        return tokenizer


def _split(dataset: Any, split: Split) -> Any:
    """Replace a `Cache`, or those in a dict, with one split of it."""
    if isinstance(dataset, dict):
        return {name: _split(each, split) for name, each in dataset.items()}
    if isinstance(dataset, str | os.PathLike):
        raise InputError(f"Open the cache first: cachepipe.open_cache({os.fspath(dataset)!r}).")
    if not isinstance(dataset, Cache):
        return dataset
    if chosen := CacheSplit(dataset.ledger, split):
        return chosen
    if split == "train":
        raise no_training_documents(dataset.ledger)
    raise InputError(f"{dataset.location} holds no document out. To evaluate on all of them, give list(cache).")


def _distinct_ledgers(dataset: Any) -> list[Ledger]:
    return list({ledger.plan.id: ledger for ledger in _ledgers(dataset)}.values())


def _ledgers(dataset: Any) -> Iterator[Ledger]:
    """Find the caches behind a data set, or a dict of them."""
    if isinstance(dataset, Cache | CacheSplit):
        yield dataset.ledger
    elif isinstance(dataset, Subset):
        yield from _ledgers(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | dict):
        for each in dataset.values() if isinstance(dataset, dict) else dataset.datasets:
            yield from _ledgers(each)
