"""The training loop. `train` reads from top to bottom, and `Trainer.train_step` makes one update."""

import logging
import math
import shlex
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash

from cachepipe.errors import CachepipeError, InputError, first_line
from cachepipe.models.devices import explain_out_of_memory
from cachepipe.models.failures import explain_model_errors
from cachepipe.models.lazy import releasing_memory
from cachepipe.results.training import TrainResult
from cachepipe.runtime.liveness import expecting_progress, note_progress
from cachepipe.runtime.signals import StoppedError, deferring_signals, stop_requested
from cachepipe.training.data.collate import MicroBatch, out_of_memory_message
from cachepipe.training.data.loader import Batch, beginnings
from cachepipe.training.distributed import DistContext, launch
from cachepipe.training.evaluation import HeldOutChunks, evaluate, make_collator, record_replies
from cachepipe.training.job import TrainJob
from cachepipe.training.muon import Muon
from cachepipe.training.objective import TOKENS, Objective
from cachepipe.training.optimizer import (
    build_optimizer,
    checkpoint_tensors,
    is_decaying,
    learning_rate,
    optimizer_step,
    rewarmed,
)
from cachepipe.training.parallel import full_tensor, parallelize, reshard, saves_memory, set_gradient_sync
from cachepipe.training.planning.defaults import after_probe, choose_eval_every, choose_sizes
from cachepipe.training.planning.hardware import peak_flops, peak_memory
from cachepipe.training.run_folder.checkpoints import Checkpoints, TrainState
from cachepipe.training.run_folder.metrics import (
    MetricsLogger,
    add_up,
    diverged_at,
    experiments_path,
    finite_or_none,
    logging_to_file,
    require_trackers,
    to_host,
)
from cachepipe.training.run_folder.saved_models import Exports

log = logging.getLogger(__name__)


def run_job(job: TrainJob) -> TrainResult | None:
    """Start the ranks and train, unless the run is done. Under torchrun, ranks other than 0 return None."""
    settings = job.recipe.train
    require_trackers(job.recipe.log)
    experiments_path(job.recipe.log, job.folder.path)  # to refuse a wrong file before any work
    return job.folder.finished_result() or launch(
        partial(train, job),
        devices=job.devices,
        role=job.kind.model_table,
        workers=settings.workers,
        rank_timeout=settings.rank_timeout,
    )


def train(job: TrainJob, dist: DistContext) -> TrainResult:
    """Train on one rank, from the latest checkpoint if there is one."""
    with _started(job, dist) as trainer:
        if trainer.state.step == 0:
            trainer.calibrate()
            trainer.evaluate()
            trainer.judge_answers()
            trainer.exports.rehearse()
            trainer.record_replies("before")
        elif trainer.eval_is_due():
            trainer.evaluate()

        with deferring_signals(), trainer.progress_bar(), trainer.saving_on_error():
            for batch, data_wait in trainer.batches():
                trainer.train_on(batch, data_wait)
                if batch.resumable:
                    stop, save = trainer.poll_stop_and_save()
                    if stop or save or batch.ends_epoch or trainer.save_is_due():
                        trainer.save()
                    if stop:
                        break
                if trainer.eval_is_due():  # after saving, so that a failed evaluation loses no training
                    trainer.evaluate()

            trainer.save()
            stop, _ = trainer.poll_stop_and_save()
            if stop:
                raise StoppedError(f"Stopped after step {trainer.state.step}. Run the same command to resume.")

        trainer.evaluate()
        trainer.exports.save_final(trainer.state.step)
        trainer.judge_answers()
        trainer.record_replies("after")
        return trainer.finish()


@contextmanager
def _started(job: TrainJob, dist: DistContext) -> Iterator["Trainer"]:
    """Lock the run's folder, build the trainer, load the latest checkpoint, and open the logs."""
    with ExitStack() as stack:
        dist.on_main(lambda: stack.enter_context(job.folder.locked()))
        if dist.is_main:
            stack.enter_context(logging_to_file(job.folder.path))
        trainer = Trainer(job, dist)
        stack.callback(trainer.loader.close)
        if dist.device.type == "cpu" and saves_memory(trainer.job.recipe.train, dist):
            stack.enter_context(releasing_memory())  # or the heap would keep most of what those settings free
        trainer.resume()
        stack.enter_context(trainer.logger.opened(resumed_step=trainer.state.step))
        yield trainer


class Trainer:
    """One rank's objective, optimiser, data loader and checkpoints, with the operations that `train` calls."""

    def __init__(self, job: TrainJob, dist: DistContext) -> None:
        self.dist, self.objective = dist, _build_objective(job, dist)
        self.costs = self.objective.costs()
        log.info(
            "The model has %s parameters, of which %s train.",
            *(f"{self.costs.parameters:,}", f"{self.costs.trainable_parameters:,}"),
        )
        settings = dist.on_main(partial(choose_sizes, job, self.objective, dist))
        with explain_out_of_memory(
            f"{job.trainee.name} and its optimiser do not fit on {dist.device}. Shard them over several workers with "
            f'train.parallel = "fsdp", or train less with {job.kind.smaller_model}.'
        ):
            self._parallel_objective = parallelize(self.objective, settings, dist)
            muon = Muon(self.objective, job.recipe.optimizer, dist) if job.recipe.optimizer.name == "muon" else None
            self.optimizer = build_optimizer(self.objective, job.recipe.optimizer, self.objective.new_parameters, muon)
        settings = after_probe(job, self.objective, settings, dist)
        collator = make_collator(self.objective, settings.micro_batch_tokens, dist)
        self.collator = replace(collator, skipped=frozenset(settings.skip_documents))
        self.loader = job.trainee.build_loader(self.objective, self.collator, dist, settings)
        self.job = job.with_sizes(settings, self.loader.expected_steps)

        folder = self.job.folder
        self.checkpoints = Checkpoints(folder.path, folder.identity, dist)
        self.exports = Exports(folder.path, self.objective, dist)
        self.logger = MetricsLogger(folder, active=dist.is_main)
        self.state = TrainState()
        self._tensors = checkpoint_tensors(self.objective, self.optimizer) | self.objective.fixed_state()
        self._held_out = HeldOutChunks(self.loader, self.collator, dist)
        self._eval_every = choose_eval_every(self.job, self.loader.expected_steps, dist)
        (self._peak_flops,) = dist.sum(peak_flops(dist.device, self.objective.dtype))
        self._saved_step = 0
        self._can_save = True  # whether the weights match `state`, so that a run could resume from them

    def resume(self) -> None:
        """Load the latest intact checkpoint, clean up after an earlier start, and record the run in its folder."""
        folder, dist = self.job.folder, self.dist
        dist.on_main(self._tidy_checkpoints)
        measure, amount = folder.length
        if rewound := self.checkpoints.rewind(amount):
            dist.on_main(partial(self.exports.rewind, rewound))
        state = self.state = self.checkpoints.load_latest(self._tensors)
        self.loader.load_state_dict(state.position)
        self._saved_step = state.step
        if amount < (least := self.loader.length_used(state.step)):
            raise InputError(
                f"{folder.path} has already trained for {least} {measure}, so it cannot end at {amount}.",
                f"Give {least} or more.",
            )
        if state.step:
            log.info("Resuming after step %d.", state.step)
        elif (folder.path / "final").exists():
            raise InputError(
                f"{folder.path} has no intact checkpoint to resume from, and starting again would replace its model.",
                f"Train with {self.job.kind.start_flag} {folder.path / 'final'} and another --out.",
            )
        dist.on_main(lambda: self.exports.tidy(self.loader.probe_document, from_scratch=not state.step))
        if write_provenance := self.job.trainee.write_provenance:
            dist.on_main(partial(write_provenance, folder.path, dist.device))
        dist.on_main(folder.start)

    def _tidy_checkpoints(self) -> None:
        folder = self.job.folder
        failed_step = folder.retried_step()  # a lower learning rate cannot repair weights that have already diverged
        first_bad_step = failed_step and diverged_at(folder.path, failed_step)
        self.checkpoints.tidy(start_over=folder.starts_over(), diverged_at=first_bad_step)

    def calibrate(self) -> None:
        """Let an objective that needs it see some training documents. A checkpoint keeps what it measures."""
        if tokens := self.objective.calibration_tokens:
            documents = self.dist.on_main(lambda: beginnings(self.loader.training_documents(), tokens))
            self.objective.calibrate(documents, self.job.recipe.train.micro_batch_tokens or tokens)
            reshard(self.objective)
            measured = self.objective.fixed_state()  # all ranks take rank 0's, as GPUs need not agree to the last bit
            for name, value in self.dist.on_main(lambda: {key: each.cpu() for key, each in measured.items()}).items():
                measured[name].copy_(value)

    def batches(self) -> Iterator[tuple[Batch, float]]:
        """Yield each remaining batch, with the seconds spent waiting for it. It ends on all ranks together."""
        batches = self.loader.batches(self.state.step)
        while True:
            started = time.perf_counter()
            with expecting_progress():
                batch = self.dist.together(partial(_next_batch, batches))
            waited = time.perf_counter() - started
            if any(self.dist.gather(batch is None)):
                return
            assert batch is not None
            yield batch, waited

    def train_on(self, batch: Batch, data_wait: float) -> None:
        """Make the next step: update the weights, advance the state, and log the metrics."""
        state, step = self.state, self.state.step + 1
        lr, lr_ramp, decaying = self.learning_rate(step, batch.progress)
        if decaying and not state.decayed_for and self._can_save:
            self.save()  # a longer run would continue from here

        started = time.perf_counter()
        with self.logger.profiling(step), expecting_progress():
            metrics = self.train_step(batch.micro_batches, step=step, lr=lr)
            speed, shared_tokens = self._speed(batch, data_wait + time.perf_counter() - started)

        state.step, state.tokens, state.position = step, state.tokens + batch.tokens, self.loader.state_dict()
        state.lr, state.lr_ramp, state.shared_tokens = lr, lr_ramp, state.shared_tokens + shared_tokens
        state.decayed_for = self.job.folder.length[1] if decaying else None
        self._can_save = batch.resumable
        position = {"epoch": batch.epoch, "tokens": state.tokens, "computed_tokens": state.tokens - state.shared_tokens}
        self.logger.log_step(step, {**metrics, **position, **speed, "data_wait_seconds": data_wait})
        self.objective.review_step(metrics)

    def learning_rate(self, step: int, progress: float) -> tuple[float, int, bool]:
        """Return this step's rate, the steps left of a second warm-up, and whether wsd's decay has begun."""
        settings, state, num_steps = self.job.recipe.optimizer, self.state, self.loader.expected_steps
        scheduled = learning_rate(settings, step=step, progress=progress, num_steps=num_steps)
        lr, ramp = rewarmed(settings, scheduled, previous=state.lr, ramp=state.lr_ramp, step=step, num_steps=num_steps)
        return lr, ramp, is_decaying(settings, step=step, progress=progress, num_steps=num_steps)

    def train_step(self, micro_batches: list[MicroBatch], *, step: int, lr: float) -> dict[str, Any]:
        """Forward, backward, clip and update. The host waits for the device only afterwards, for the metrics."""
        dist, recipe = self.dist, self.job.recipe
        (loss_tokens,) = dist.sum(sum(batch.loss_tokens for batch in micro_batches))
        if not loss_tokens or step in recipe.train.skip_steps:  # skipped positions can leave a step without loss tokens
            return {"lr": lr, "loss_tokens": 0}
        # The random state depends only on the step, so a resumed run draws the same numbers as an uninterrupted one.
        torch.manual_seed(xxhash.xxh3_64_intdigest(f"{recipe.train.seed},{step},{dist.rank}".encode()))

        self.objective.step = step
        self.objective.set_dropout(active=True)
        batch_sums: list[dict[str, torch.Tensor]] = []
        for number, batch in enumerate(micro_batches, 1):
            set_gradient_sync(self._parallel_objective, enabled=number == len(micro_batches))
            with (
                explain_out_of_memory(out_of_memory_message(batch)),
                explain_model_errors(self.job.trainee.name, "be trained") if step == 1 else nullcontext(),
            ):
                loss, sums = self._parallel_objective(batch)
                (loss * (dist.world_size / loss_tokens)).backward()  # the world size undoes the averaging over ranks
            batch_sums.append(sums)
            note_progress()
            self.logger.log_micro_batch(number, len(micro_batches))
        self.objective.set_dropout(active=False)

        sums = add_up(batch_sums)
        gradients = [weight.grad for weight in self.objective.parameters() if weight.grad is not None]
        norm = full_tensor(torch.nn.utils.get_total_norm(gradients))
        finite = dist.all_true(sums["loss"].isfinite() & norm.isfinite())
        could_save, self._can_save = self._can_save, False
        optimizer_step(self.optimizer, finite=finite, lr=lr, norm=norm, clip=recipe.optimizer.clip)

        values = to_host(sums | {"grad_norm": norm})
        grad_norm = values.pop("grad_norm")
        means = _means(dist.sum_by_name(values), loss_tokens)
        if not math.isfinite(means["loss"] + grad_norm):
            # No update was made, so the weights can still be saved, unless they fail on the probe document too.
            usable = bool(self.exports.outputs()[1].isfinite().all())
            self._can_save = could_save and all(dist.gather(usable))
            raise self._non_finite_error(step, micro_batches, [math.isfinite(each["loss"]) for each in batch_sums])
        marks = {"approximate": list(self.objective.approximate)} if self.objective.approximate else {}
        return {**means, **marks, "lr": lr, "grad_norm": grad_norm, "loss_tokens": int(loss_tokens)}

    def _speed(self, batch: Batch, seconds: float) -> tuple[dict[str, float | None], int]:
        """Return a step's throughput, MFU on GPUs and highest peak memory, and its tokens in shared prefixes."""
        own = [each for each in batch.micro_batches if each.sources]
        flops, shared = self.dist.sum(sum(map(self.costs.flops, own)), sum(sum(each.shared) for each in own))
        return {
            "tokens_per_second": batch.tokens / seconds,
            "computed_tokens_per_second": (batch.tokens - shared) / seconds,
            "mfu": flops / seconds / self._peak_flops if self._peak_flops else None,
            "peak_memory_bytes": round(self.dist.max(peak_memory(self.dist.device))),
        }, round(shared)

    def progress_bar(self) -> AbstractContextManager[None]:
        return self.logger.progress_bar(self.state.step, self.loader.expected_steps)

    def eval_is_due(self) -> bool:
        return bool(self._eval_every) and self.state.step % self._eval_every == 0

    def evaluate(self) -> None:
        """Evaluate on the held-out data, at most once per step, and export the model if it is the best so far."""
        state, recipe = self.state, self.job.recipe
        if not recipe.eval.max_tokens or (state.last_eval and state.last_eval["step"] == state.step):
            return
        per_token = self._per_token_metrics()
        if not (per_token or self.job.trainee.judge_answers):
            return
        metrics = {"step": state.step, **per_token}
        state.first_eval, state.last_eval = state.first_eval or metrics, metrics
        state.position = self.loader.state_dict()  # the loader may have fixed which documents are evaluated
        if figure := self.job.trainee.judge_answers and recipe.answers.best:
            self.judge_answers()
            self._save_if_best_answers(figure, metrics["answers"][figure])
        elif per_token:
            self._save_if_best(metrics)

    def judge_answers(self) -> None:
        """Add the figures of the model's generated answers to this step's evaluation, unless it has them."""
        judge, metrics = self.job.trainee.judge_answers, self.state.last_eval
        if not (judge and metrics) or "answers" in metrics:
            return
        log.info("Step %d: the student answers the prompts.", self.state.step)
        with expecting_progress():
            answers = judge(self.objective, self.dist)
        metrics["answers"] = answers.to_dict()
        self.logger.log_answers(self.state.step, answers)

    def _per_token_metrics(self) -> dict[str, Any]:
        """Measure and log the metrics on the held-out documents. There are none without such documents."""
        state, recipe = self.state, self.job.recipe
        with expecting_progress():
            evaluation = evaluate(self.objective, self._held_out, self.dist)
        if evaluation is None:
            if state.step == 0:
                yet = " yet" if recipe.train.follow else ""
                log.info("There are no held-out documents%s, so evaluation is skipped.", yet)
            return {}
        metrics = evaluation.metrics
        if caches := self.loader.mixed_caches():
            by_cache = {} if recipe.eval.manifest else evaluation.by_cache
            metrics["caches"] = [
                cache.to_dict() | finite_or_none(by_cache.get(number, {})) for number, cache in enumerate(caches)
            ]
            name = self.objective.best_metric
            for each in metrics["caches"] if by_cache else ():
                if each.get(name) is not None:
                    log.info("Step %d, %s: %s %.4f", state.step, each["location"], name, each[name])
                elif "loss_tokens" not in each and not state.step:
                    log.warning("Nothing of %s is evaluated, so the held-out metrics leave it out.", each["location"])
        self.logger.log("eval", state.step, metrics)
        if self.dist.is_main:
            evaluation.worst.save(self.job.folder.path, step=state.step, metric=self.objective.best_metric)
        return finite_or_none(metrics)

    def _save_if_best(self, metrics: dict[str, Any]) -> None:
        step, best = self.state.step, self.exports.best()
        name = best["metric"] if best else self.objective.best_metric  # a run keeps the metric that it began with
        if (score := metrics[name]) is None:
            problem = "cannot be estimated" if name in metrics["approximate"] else "is not finite"
            log.info("Step %d: held-out %s %s", step, name, problem)
            return
        log.info("Step %d: held-out %s %.4f%s", step, name, score, " (approximate)" * (name in metrics["approximate"]))
        sign = -1 if self.objective.higher_is_better else 1
        if best is None or sign * score < sign * best["score"]:
            self._save_best(name, score)

    def _save_if_best_answers(self, figure: str, score: float | None) -> None:
        """Shares of prompts often tie, and then the model that has trained longer is kept."""
        if score is None:
            raise InputError(f"No prompt has a {figure}, so answers.best cannot choose best/.")
        log.info("Step %d: the answers' %s is %.4f", self.state.step, figure, score)
        best = self.exports.best()
        if best is None or (score, self.state.step) > (best["score"], best["step"]):
            self._save_best(f"answers.{figure}", score)

    def _save_best(self, name: str, score: float) -> None:
        try:
            self.exports.save_best({"step": self.state.step, "metric": name, "score": score})
        except CachepipeError as error:
            if not self.state.step:
                raise
            log.warning("best/ stays as it was. %s", error)

    def poll_stop_and_save(self) -> tuple[bool, bool]:
        """Return whether any rank was told to stop, and whether a file named `save` is in the run's folder."""
        asked = self.dist.is_main and (self.job.folder.path / "save").exists()
        stops, saves = self.dist.sum(stop_requested(), asked)
        return stops > 0, saves > 0

    def save_is_due(self) -> bool:
        every = self.job.recipe.train.save_every
        return bool(every) and self.state.step // every > self._saved_step // every

    def save(self) -> None:
        """Write a checkpoint, unless this step has one."""
        if self.state.step > self._saved_step:
            self._saved_step = self.state.step  # set first, so that `saving_on_error` does not retry a failed write
            self.checkpoints.save(self._tensors, self.state, keep=self.job.recipe.train.keep_checkpoints)
        if self.dist.is_main:
            (self.job.folder.path / "save").unlink(missing_ok=True)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Write an extra checkpoint before an error ends the run, if the weights are consistent.

        If only this rank has failed, the others are waiting for it, so it must write alone. With FSDP it cannot.
        """
        try:
            yield
        except Exception as error:
            together = self.dist.world_size == 1 or getattr(error, "on_all_ranks", False)
            has_unsaved_steps = self._can_save and self.state.step > self._saved_step
            if has_unsaved_steps and (together or self.job.recipe.train.parallel == "ddp"):
                try:
                    if together:
                        self.checkpoints.save(self._tensors, self.state, keep=None)
                    else:
                        self.checkpoints.save_alone(self._tensors, self.state)
                    log.warning("An error ends the run. Step %d is saved, to resume or to export.", self.state.step)
                except (CachepipeError, OSError, RuntimeError) as failure:
                    log.warning("An error ends the run, and its last step cannot be saved. %s", first_line(failure))
            raise

    def record_replies(self, when: str) -> None:
        if self.objective.generates_text and (tokens := self.job.recipe.log.example_tokens):
            folder = self.job.folder.path if self.dist.is_main else None
            record_replies(self.objective, self.loader.prompt_documents(), tokens, folder, when)

    def finish(self) -> TrainResult:
        """Record the run as done, and return its result."""
        state, folder, caches = self.state, self.job.folder, self.loader.mixed_caches()
        result = TrainResult.model_validate(
            {
                **folder.models(),
                "steps": state.step,
                "tokens": state.tokens,
                "computed_tokens": state.tokens - state.shared_tokens,
                "parameters": self.costs.parameters,
                "trainable_parameters": self.costs.trainable_parameters,
                "eval_before": state.first_eval,
                "eval_after": state.last_eval,
                **({"caches": caches} if caches else {}),
            }
        )
        self.logger.log_experiment(self.job.trainee.name, result)
        if self.dist.is_main:
            folder.write(result)
        log.info("Finished at step %d.", state.step)
        if self.dist.is_main and (unmet := sorted(set(self.collator.skipped) - self.collator.met)):
            log.warning(
                "train.skip_documents: %s was not seen since training last started. Check the name.", ", ".join(unmet)
            )
        _warn_if_worse(result, self.objective)
        return result

    def _non_finite_error(self, step: int, micro_batches: list[MicroBatch], finite: list[bool]) -> CachepipeError:
        """Build the error for a non-finite step, listing the documents that may have caused it."""
        self.dist.on_main(partial(self.job.folder.write, None, not_finite_at=step))
        own = [(ok, name) for ok, batch in zip(finite, micro_batches, strict=True) for name in batch.sources]
        documents = [pair for pairs in self.dist.gather(own) for pair in pairs]
        bad_documents = [name for ok, name in documents if not ok]
        named = list(dict.fromkeys(bad_documents or [name for _, name in documents]))
        listed = ", ".join(named[:20]) + (f" and {len(named) - 20} more" if len(named) > 20 else "")
        skip = f"--set train.skip_steps={','.join(map(str, [*self.job.recipe.train.skip_steps, step]))}"
        if len(named) <= 3:
            skip = " ".join(f"--skip-document {shlex.quote(name)}" for name in named)
        error = CachepipeError(
            f"The {'loss' if bad_documents else 'gradient'} of step {step} is not finite, so the run stopped before "
            f"the update. The documents were: {listed}.",
            "Run again with a lower --lr, which goes back to a checkpoint from before the loss grew. Or, to leave "
            f"these documents out, add {skip}",
        )
        error.on_all_ranks = True
        return error


def _build_objective(job: TrainJob, dist: DistContext) -> Objective:
    """Build the objective with lazy weights. Only rank 0 runs the checks that need to read them."""
    trainee = job.trainee
    surveyed = dist.on_main(partial(trainee.survey, dist.device)) if trainee.survey else {}
    weights = "checked" if dist.is_main else "unchecked"
    return dist.together(partial(trainee.build_objective, dist.device, weights, **surveyed))


def _next_batch(batches: Iterator[Batch]) -> Batch | None:
    with suppress(StoppedError):  # a signal came while the loader was waiting for a teacher
        return next(batches, None)
    return None


def _means(sums: dict[str, float], loss_tokens: float) -> dict[str, float]:
    """Divide each sum by the number of tokens that it covers. A sum over no tokens is left out."""
    tokens = {name: sums.get(name + TOKENS, loss_tokens) for name in sums if not name.endswith(TOKENS)}
    return {name: sums[name] / count for name, count in tokens.items() if count}


def _warn_if_worse(result: TrainResult, objective: Objective) -> None:
    name = objective.best_metric
    first, last = (each.value(name) if each else None for each in (result.eval_before, result.eval_after))
    if first is not None and last is not None:
        larger, smaller, verb = (first, last, "fell") if objective.higher_is_better else (last, first, "rose")
        if larger > 1.05 * smaller + 1e-3:
            log.warning("The held-out %s %s from %.4g to %.4g. Try a lower --lr.", name, verb, first, last)
