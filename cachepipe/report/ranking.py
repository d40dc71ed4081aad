"""`cachepipe runs`: group a folder's runs by what their scores measure, and rank each group."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachepipe.config.comparing import RunsOptions
from cachepipe.errors import InputError
from cachepipe.report.page import page_path
from cachepipe.report.ranking_page import ranking_page
from cachepipe.report.ranking_records import ANSWERS, RUN, StoredRun, read_stored_run
from cachepipe.results.comparing import CurvePoint, RankedRun, RunGroup, RunsResult
from cachepipe.runtime.durable import replace_text

_DEEPEST = 4  # levels of folders that are searched
_ANSWER_FIGURES = ("answers.accuracy", "answers.agreement", "answers.score")
_HIGHER_IS_BETTER = (*_ANSWER_FIGURES, "accepted_length", "top1_agreement")
_WITHOUT_TEMPERATURE = (*_HIGHER_IS_BETTER, "cross_entropy")
_WITHOUT_BEST = ("accepted_length", "forward_kl", "cross_entropy", *_ANSWER_FIGURES)  # a run gets the first that it has
_DIVERGENCE_SETTINGS = {"jsd": ["beta"], "skew_kl": ["skew"], "loss": ["divergence", "ce_weight", "beta", "skew"]}


@dataclass(frozen=True)
class _Scored:
    """A run with its curve of one metric. `conditions` has all that must be equal for two scores to be comparable."""

    name: str
    run: StoredRun
    metric: str | None
    curve: list[CurvePoint]
    conditions: dict[str, Any]

    def signed(self, point: CurvePoint) -> float:
        """Return a value for which lower is better."""
        return -point.value if self.metric in _HIGHER_IS_BETTER else point.value

    @property
    def score(self) -> CurvePoint | None:
        """The better of two evaluations: that of `best/`, and the last."""
        of_best = [point for point in self.curve if self.run.best and point.step == self.run.best.step]
        return min([*self.curve[-1:], *of_best], key=self.signed, default=None)


def rank_runs(folder: Path, options: RunsOptions) -> RunsResult:
    """Rank the runs in a folder and its subfolders. Nothing in a run's folder is changed."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the runs.")
    scored, unreadable = [], {}
    for path in _find_runs(folder, _DEEPEST):
        name = folder.resolve().name if path == folder else str(path.relative_to(folder))
        try:
            scored.append(_score(name, read_stored_run(path), options.metric))
        except InputError as error:
            unreadable[name] = str(error)
    if not scored:
        reasons = "".join(f" {name}: {reason}" for name, reason in unreadable.items())
        raise InputError(f"{folder} holds no run of train, rounds or draft that can be read.{reasons}")
    if options.metric and all(each.metric != options.metric for each in scored):
        raise InputError(f"No run in {folder} can be ranked by {options.metric}. Leave --metric out, or give another.")

    by_conditions: dict[str, list[_Scored]] = {}
    for each in scored:
        by_conditions.setdefault(json.dumps(each.conditions, sort_keys=True), []).append(each)
    groups = sorted(by_conditions.values(), key=lambda group: (group[0].metric is None, -len(group)))
    ranked = [_ranked(group, groups[0][0]) for group in groups]
    result = RunsResult(folder=str(folder), groups=ranked, unreadable=unreadable)
    if not options.html:
        return result
    replace_text(path := page_path(options.html), ranking_page(result))
    return result.model_copy(update={"report": str(path)})


def _find_runs(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the runs' folders by name. Caches, hidden folders and links are not searched, but a link may be a run."""
    if (folder / RUN).is_file():
        yield folder
    elif depth and not (folder / "plan.json").exists():
        for path in sorted(folder.glob("[!.]*/")):
            yield from _find_runs(path, 0 if path.is_symlink() else depth - 1)


def _score(name: str, run: StoredRun, wanted: str | None) -> _Scored:
    """Choose a run's metric: the `wanted` one if the run has it, and otherwise the one that chose its `best/`."""
    if run.command == "rounds" and wanted == "cross_entropy":  # on its own replies, that measures only confidence
        wanted = None
    for metric in (wanted, run.best and run.best.metric, *_WITHOUT_BEST):
        if metric and (curve := run.curve(metric)):
            return _Scored(name, run, metric, curve, _conditions(run, metric))
    return _Scored(name, run, None, [], {})


def _conditions(run: StoredRun, metric: str) -> dict[str, Any]:
    """Return what a run's score depends on besides its model, by the words that messages use."""
    loss = {} if run.command == "draft" else run.identity.get("loss", {})
    return {
        "command": run.command,
        "held-out data": _answered(run, metric) if metric.startswith(ANSWERS) else _held_out(run, metric),
        "metric": metric,
        "temperature": None if metric in _WITHOUT_TEMPERATURE else loss.get("temperature"),
        "loss": {key: loss.get(key) for key in _DIVERGENCE_SETTINGS.get(metric, ())},
        "depth": run.identity.get("draft", {}).get("depth"),
    }


def _answered(run: StoredRun, metric: str) -> list[Any]:
    """Identify the prompts that a run's student answers, and how the answers are judged."""
    test = {key: value for key, value in (run.identity.get("answers") or {}).items() if key != "best"}
    return [test, run.evaluations(metric)[0]["answers"].get("max_new_tokens")]


def _held_out(run: StoredRun, metric: str) -> list[Any]:
    """Identify the documents on which a run is evaluated, and the teacher that it is measured against."""
    identity, train = run.identity, run.identity.get("train", {})
    skip_first = identity.get("loss", {}).get("skip_first")
    if run.command == "rounds":  # the student answers prompts, which the seed chooses
        rounds = [identity.get("rounds", {}).get(key) for key in ("eval_prompts", "fixed_share")]
        others = [identity.get(key) for key in ("caches", "sources", "data", "template", "split", "sample", "eval")]
        return [*others, *rounds, identity.get("teachers"), train.get("seed"), skip_first]
    # The documents come in a fixed order, so the count differs with eval.max_tokens, loss.skip_first and --follow.
    loss_tokens = run.evaluations(metric)[0].get("loss_tokens")
    if eval_cache := identity.get("eval_cache"):
        return ["all of", eval_cache, loss_tokens]
    teacher_weights = train.get("weights") if train.get("combine") == "join" else None
    return [identity.get("caches"), teacher_weights, loss_tokens]


def _ranked(group: Sequence[_Scored], first: _Scored) -> RunGroup:
    """Rank one group. `first` is a run of the first group. Equal scores share a rank."""
    scores = {each.name: each.signed(each.score) for each in group if each.score}
    keys = dict.fromkeys(key for each in group for key in each.run.settings)
    differing = [
        key
        for key in keys
        if len({json.dumps(each.run.settings[key]) for each in group if key in each.run.settings}) > 1
    ]
    runs = []
    for each in sorted(group, key=lambda each: scores.get(each.name, 0)):
        score, (steps, tokens, seconds) = each.score, each.run.progress[-1]
        runs.append(
            RankedRun(
                name=each.name,
                command=each.run.command,
                status=each.run.status,
                rank=1 + sum(other < scores[each.name] for other in scores.values()) if score else None,
                score=score.value if score else None,
                score_step=score.step if score else None,
                model=_saved_model(each.run, score.step) if score else None,
                steps=steps,
                tokens=tokens,
                seconds=seconds,
                settings={key: each.run.settings.get(key) for key in differing},
                curve=each.curve,
            )
        )
    metric, conditions = group[0].metric, group[0].conditions
    differs_in = [name for name, value in conditions.items() if value != first.conditions[name]]
    return RunGroup(
        metric=metric,
        higher_is_better=metric in _HIGHER_IS_BETTER,
        differs_in=["command"] if "command" in differs_in else differs_in,
        runs=runs,
    )


def _saved_model(run: StoredRun, step: int) -> str | None:
    """Return the folder of the run's model of this step, if it has one."""
    if run.best and run.best.step == step:
        return str(run.path / "best")
    is_final = run.status == "finished" and step == run.progress[-1][0] and (run.path / "final").is_dir()
    return str(run.path / "final") if is_final else None
