"""Find the settings that have no effect on a command, and warn of them or refuse them."""

import logging
from collections.abc import Collection, Iterator

from cachepipe.config.base import Options
from cachepipe.config.commands import Command
from cachepipe.config.recipe import Recipe
from cachepipe.config.teacher import ENGINE_KEYS
from cachepipe.errors import InputError

log = logging.getLogger(__name__)


def check_unused(command: Command[Options], recipe: Recipe, typed: Collection[str]) -> None:
    """Refuse the changed settings that the command `refuses`, and warn of any other setting without effect.

    `typed` has the keys that were given on the command line. A recipe's file may serve several commands, so a setting
    in the file counts only if this command reads its table.
    """

    def is_changed(key: str) -> bool:
        table, _, name = key.partition(".")
        return name in getattr(recipe, table).changed()

    if refused := next(filter(is_changed, command.refuses), None):
        raise InputError(f"{refused} has no effect on `cachepipe {command.name}`. Leave it out.")
    for key in typed:
        if not command.reads_key(key):
            log.warning("%s has no effect on `cachepipe %s`.", key, command.name)
    if "teacher.engine" in typed and recipe.teacher.server and recipe.teacher.engine == "transformers":
        log.warning("teacher.engine has no effect while teacher.server is set.")
    for key, is_idle, because in _conditions(command.name, recipe):
        if is_idle and command.reads_key(key) and is_changed(key):
            log.warning("%s has no effect %s.", key, because)
    if command.reads_key("teachers") and recipe.teachers:
        _check_teachers(command.name, recipe)


def _check_teachers(command: str, recipe: Recipe) -> None:
    """Warn of the keys of `[[teachers]]` without effect, and of those of `[teacher]` that no teacher uses."""
    unused = set(recipe.teacher.changed())
    for teacher, own in zip(recipe.teachers, recipe.by_teacher().values(), strict=True):
        conditions = _engine_conditions(command, own.model_copy(update={"teachers": []}))
        idle = {key.removeprefix("teacher."): because for key, is_idle, because in conditions if is_idle}
        for key in idle.keys() & teacher.changed():
            log.warning("%s of the teacher %s has no effect %s.", key, teacher.label, idle[key])
        unused &= idle.keys() | teacher.replaced_keys
    for key in sorted(unused):
        log.warning("teacher.%s has no effect, since none of [[teachers]] uses it.", key)


def _conditions(command: str, recipe: Recipe) -> list[tuple[str, bool, str]]:
    """List the settings that depend on others, as (key, whether it has no effect now, the reason)."""
    train, no_eval = recipe.train, command != "eval" and not recipe.eval.max_tokens
    name = command.partition(" ")[0]
    own_replies_only = command == "rounds" and not recipe.rounds.fixed_share
    only_cross_entropy = recipe.loss.ce_weight == 1 and (command != "rounds" or recipe.rounds.fixed_share == 1)
    lacks_forward_kl = only_cross_entropy or recipe.loss.divergence != "forward_kl"
    return [
        ("loss.divergence", only_cross_entropy, "with --ce-weight 1, which trains on cross-entropy alone"),
        ("loss.control_variate", lacks_forward_kl, "without forward KL"),
        ("loss.tail_weight", lacks_forward_kl, "without forward KL"),
        ("loss.ce_weight", own_replies_only, "without --fixed-share: only rows that keep their own reply get it"),
        ("rounds.student_engine", recipe.rounds.fixed_share == 1, "with --fixed-share 1, where no row is sampled"),
        ("rounds.vllm", recipe.rounds.student_engine != "vllm", "without --student-engine vllm"),
        ("sample.batch_size", command == "rounds" and recipe.rounds.student_engine == "vllm", "in vLLM"),
        ("train.follow_timeout", not train.follow, "without --follow"),
        ("train.combine", len(train.manifests) == 1, "on a single cache"),
        ("train.parallel", train.workers == 1, "with one worker"),
        ("train.rank_timeout", train.workers == 1, "with one worker"),
        ("train.device_memory", command == "rounds", "in rounds, where the teacher shares the device"),
        ("cache.max_tokens", command == "rounds", "on `cachepipe rounds`"),
        *(
            (f"data.{key}", own_replies_only or command.startswith("sample"), "on replies that a model writes")
            for key in ("append_eos", "when_too_long")
        ),
        ("select.seed", not recipe.select.max_tokens, "without --max-tokens"),
        ("eval.every", no_eval, "with eval.max_tokens = 0"),
        ("eval.manifest", no_eval, "with eval.max_tokens = 0"),
        ("rounds.eval_prompts", no_eval, "with eval.max_tokens = 0"),
        (
            "student.layout",
            command == "sample" and not recipe.student.share_prefixes,
            "on `cachepipe sample` without share_prefixes",
        ),
        *(
            (f"{table}.fused_blocks", name in ("sample", "prune"), f"on `cachepipe {name}`, which never fuses them")
            for table in ("teacher", "student")
        ),
        *(
            (f"{table}.fused_blocks", train.compile and command != "eval", "with train.compile, which fuses on its own")
            for table in ("student", "draft")
        ),
        ("train.tf32", (recipe.draft if command == "draft" else recipe.student).dtype == "bf16", 'with dtype = "bf16"'),
        ("sample.seed", not recipe.sample.temperature, "at temperature 0"),
        ("sample.top_p", not recipe.sample.temperature, "at temperature 0"),
        ("sample.samples", not recipe.sample.temperature, "at temperature 0, other than to repeat each reply"),
        *_engine_conditions(command, recipe),
    ]


def _engine_conditions(command: str, recipe: Recipe) -> Iterator[tuple[str, bool, str]]:
    runs_in = recipe.teacher.runs_in
    if recipe.teachers and command in ("cache", "rounds"):  # `_check_teachers` covers these
        return
    if command == "eval" or (command == "cache" and recipe.cache.tokens_only):
        because = "on `cachepipe eval`, which runs transformers" if command == "eval" else "with --tokens-only"
        yield from ((f"teacher.{key}", True, because) for key in ENGINE_KEYS)
        return
    for key in ("attention", "layout", "fused_blocks", "hub_kernels", "device_memory", "cpu_memory"):
        yield f"teacher.{key}", runs_in != "transformers", "on an engine or a server"
    yield "teacher.vllm", runs_in != "vllm", "on a server" if runs_in == "server" else "without --engine vllm"
    yield "teacher.devices_per_worker", runs_in == "server", "on a server"
    yield "teacher.requests", runs_in == "transformers", "without --engine vllm or --server"
    for key in ("served_name", "server_timeout"):
        yield f"teacher.{key}", runs_in != "server", "without --server"
    yield "teacher.text_only", (command, runs_in) != ("sample --teacher", "server"), "except in `sample --server`"
    yield "teacher.batch_tokens", command == "sample --teacher", "on `cachepipe sample`"
    yield "teacher.dtype", command == "sample --teacher" and runs_in == "server", "on a server's replies"
