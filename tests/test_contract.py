"""What every command promises. The tests run over the table of commands, so a new command needs a job in `jobs`."""

import inspect
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

import cachepipe
from cachepipe.cli.main import main
from cachepipe.config.commands import COMMANDS
from cachepipe.results.base import Result
from tests import tiny
from tests.commands import arguments, contents, free_port, run

BY_NAME = {command.name: command for command in COMMANDS}
WRITERS = [name for name, each in BY_NAME.items() if "out" in (*each.flags, *each.options.model_fields)]
OWN_WRITERS = [name for name in WRITERS if name != "demo"]  # the demo is one call of distill
KILLS = int(os.environ.get("CACHEPIPE_TEST_KILLS", 4))  # per command; raise it to kill before every single write
BRIEF = {"log.example_tokens": 2}
SMALL_DEMO = {"EXAMPLES": 1, "TRAINING_PROMPTS": 6, "TEST_PROMPTS": 2}
WHOLE_JOBS = ("demo", "distill")  # each runs most of the other commands


def cases(names):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in WHOLE_JOBS)) for n in names]
    )


@dataclass
class Job:
    """One call of a command. `payload` matches the files that hold its output, and `read` gives their content."""

    positional: tuple = ()
    flags: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    payload: str = ""
    read: Callable | None = None
    patches: dict = field(default_factory=dict)

    def inputs(self):
        return [each for each in (*self.positional, *self.flags.values()) if isinstance(each, Path)]

    def files(self, out):
        return sorted(out.parent.glob(out.name + self.payload))

    def content(self, out):
        assert self.files(out)
        return self.read(out) if self.read else [path.read_bytes() for path in self.files(out)]

    def words(self, name, **more):
        return arguments(name, *self.positional, json=True, set=self.settings, **self.flags, **more)


def write_responses(path, cache):
    """Write a cache's documents as saved vLLM responses, in which each token is its own best guess."""
    responses = []
    for document in cachepipe.open_cache(cache):
        ids = document.input_ids.tolist()
        entries = [None, *({str(id_): {"logprob": -0.1, "rank": 1, "decoded_token": ""}} for id_ in ids[1:])]
        responses.append({"choices": [{"prompt_token_ids": ids, "prompt_logprobs": entries}]})
    return tiny.write_rows(path, responses)


@pytest.fixture(scope="module")
def jobs(saved, data, cached, tmp_path_factory):
    """A job for each command, on copies of the inputs."""
    root = tmp_path_factory.mktemp("inputs")
    originals = {
        "teacher": saved(),
        "student": saved(seed=1),
        "other": saved(swap=("a", "b")),
        "cache": cached(),
        "states": cached(saved(num_hidden_layers=4), for_draft=True),
    }
    teacher, student, other, cache, states = (shutil.copytree(path, root / name) for name, path in originals.items())
    rows, responses = Path(shutil.copy(data, root)), write_responses(root / "responses.jsonl", cache)
    text = tiny.write_rows(root / "text.jsonl", [{"text": f"a teacher {word}"} for word in tiny.WORDS])
    run("cache", teacher=teacher, data=text, unit_rows=4, out=root / "text")
    run("train", manifest=cache, student=student, steps=1, out=root / "run")
    a_cache, a_run = {"payload": "/shards/*", "read": contents}, {"payload": "/final/*.safetensors"}
    a_model, steps = {"payload": "/*.safetensors"}, {"steps": 3, "batch_tokens": 200, "save_every": 1}
    prompts = {"teacher": teacher, "data": rows, "max_new_tokens": 3}
    demo = {
        f"cachepipe.api.demo.{key}": value
        for key, value in (SMALL_DEMO | {"TEACHER": str(teacher), "STUDENT": str(student)}).items()
    }
    return {
        "demo": Job(payload="/topics/model/*.safetensors", patches=demo),
        "distill": Job(
            (),
            prompts | {"student": student, "steps": 2, "max_rows": 8, "eval_fraction": 0.4},
            BRIEF | {"answers.max_new_tokens": 2},
            payload="/model/*.safetensors",
        ),
        "cache": Job((), {"teacher": teacher, "data": rows, "unit_rows": 6}, **a_cache),
        "inspect": Job((cache,), {"show": 1}),
        "select": Job((cache,), {"max_length": 24}, **a_cache),
        "train": Job((), {"manifest": cache, "student": student, **steps}, BRIEF, **a_run),
        "eval": Job((), {"manifest": cache, "student": student, "by": "source"}),
        "export": Job((root / "run",), **a_model),
        "sample": Job((), prompts | {"batch_size": 2}),
        "rounds": Job((), prompts | {"student": student, "rounds": 3, "prompts": 2, "save_every": 1}, BRIEF, **a_run),
        "prune": Job(
            (), {"manifest": cache, "student": student, "layers": 1, "mlp_size": 32, "tokens": 128}, **a_model
        ),
        "draft": Job((), {"manifest": states, "vocab_size": 96, **steps}, **a_run),
        "retokenize": Job((root / "text",), {"tokenizer": other}, **a_cache),
        "serve": Job((cache,), {"port": free_port()}, patches={"cachepipe.Server.wait": lambda _: None}),
        "import": Job(("vllm", responses), {"tokenizer": teacher, "unit_rows": 6}, **a_cache),
        "repair": Job((cache,)),
        "bench": Job((), {"model": [teacher, student], "data": rows, "max_prompts": 2, "max_new_tokens": 2}),
        "runs": Job((root / "run",)),
    }


def snapshot(paths):
    files = (file for path in paths for file in ([path] if path.is_file() else path.rglob("*")))
    return {file: file.read_bytes() if file.is_file() else None for file in files}


@pytest.fixture
def job(name, jobs, monkeypatch):
    """The command's job. Whatever a test does with it, the job's inputs must stay as they were."""
    for target, value in jobs[name].patches.items():
        monkeypatch.setattr(target, value)
    before = snapshot(jobs[name].inputs())
    yield jobs[name]
    assert snapshot(jobs[name].inputs()) == before


def invoke(words, *codes):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code in (codes or (0,)), result.stderr
    return result


def test_the_command_line_has_exactly_the_commands_of_the_table(jobs):
    assert list(main.commands) == list(BY_NAME) and jobs.keys() == BY_NAME.keys()


@pytest.mark.parametrize("name", BY_NAME)
def test_the_functions_parameters_are_the_commands(name):
    function = getattr(cachepipe, BY_NAME[name].function)
    flags = {each.opts[0].strip("-").replace("-", "_") for each in main.commands[name].params} - {"json", "fallback"}
    assert {"set" if key == "settings" else key for key in inspect.signature(function).parameters} == flags
    assert function.__doc__ and inspect.isfunction(function) and function.__name__ in cachepipe.__all__


def results_in(value):
    if isinstance(value, Result):
        yield value
        value = [getattr(value, name) for name in value.model_fields_set]
    for each in value if isinstance(value, list) else ():
        yield from results_in(each)


def untimed(result, name):
    """Leave out the measurements that differ from one call of `bench` to the next."""
    for model in result["models"] if name == "bench" else ():
        model |= {"peak_memory_bytes": None, "timings": [sorted(each) for each in model["timings"]]}
    return result


@cases(BY_NAME)
def test_the_function_returns_what_the_command_prints(name, job, tmp_path):
    out = {"out": tmp_path / "new" / "out"} if name in WRITERS else {}
    settings = {"settings": job.settings} if job.settings else {}
    result = getattr(cachepipe, BY_NAME[name].function)(*job.positional, **job.flags, **out, **settings)
    if isinstance(result, cachepipe.Server):
        result.close()
    assert type(result).__name__ in cachepipe.__all__
    for part in results_in(result):  # only a set of metrics may have further keys, such as a draft's for each depth
        assert not part.model_extra or hasattr(part, "forward_kl"), "every key has a type"

    again = invoke(job.words(name, **out))
    assert untimed(json.loads(again.stdout), name) == untimed(json.loads(json.dumps(result.to_dict())), name)
    if name in WRITERS:
        assert "already done" in again.stderr
    if name in WRITERS and name not in WHOLE_JOBS:  # whose results hold timings
        shutil.rmtree(tmp_path / "new")
        assert json.loads(invoke(job.words(name, **out)).stdout) == json.loads(again.stdout)
    assert invoke([word for word in job.words(name, **out) if word != "--json"]).stdout.strip()


@cases(WRITERS)
def test_a_damaged_output_is_refused_or_written_again(name, job, tmp_path):
    invoke(words := job.words(name, out=(out := tmp_path / "out")))
    expected, file = job.content(out), job.files(out)[0]
    for damage in (lambda: os.truncate(file, file.stat().st_size // 2), file.unlink):
        damage()
        if (result := invoke(words, 0, 1, 2)).exit_code:
            assert str(out) in result.stderr
        else:
            assert job.content(out) == expected


@pytest.mark.parametrize("name", OWN_WRITERS)
def test_an_input_is_refused_as_the_output(name, job):
    for path in job.inputs():
        for out in (path, *(sorted(path.glob("*.json"))[:1] if path.is_dir() else ())):
            invoke(job.words(name, out=out), 2)


def in_child(words, patches, environment, folder, kill_at, barrier, count):
    """Run a command, and count the renames and links in `folder`, by which every command publishes its work."""
    events = {"os.remove": 0} if words[0] == "repair" else {"os.rename": 1, "os.link": 1}  # -> the path's position

    def before_write(event, details):
        if event in events and str(details[events[event]]).startswith(folder):
            count.value += 1
            if count.value == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02 if barrier else 0)  # so that two commands overlap

    os.environ.update(environment)
    for target, value in patches.items():
        patch(target, value).start()
    sys.addaudithook(before_write)
    if barrier:
        barrier.wait()
    main(words)


@pytest.fixture(scope="module")
def forks():
    """Start processes from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "cachepipe.on_policy.rounds", "transformers.models.llama.modeling_llama"])
    return context


def spawn(forks, name, job, out, kill_at=0, barrier=None):
    count = forks.RawValue("i")
    words = arguments(name, out) if name == "repair" else job.words(name, out=out)
    details = (words, job.patches, dict(os.environ), str(out.parent), kill_at, barrier, count)
    (process := forks.Process(target=in_child, args=details)).start()
    return process, count


def names_beside(out):
    return sorted(path.name for path in out.parent.iterdir())


def exit_code(process):
    process.join(240)
    process.kill()
    return process.exitcode


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_WRITERS)
def test_a_killed_command_resumes_to_the_same_output(name, job, forks, tmp_path):
    process, writes = spawn(forks, name, job, whole := tmp_path / "whole" / "out")
    assert exit_code(process) == 0 and writes.value
    for kill_at in sorted({1 + round(each * (writes.value - 1) / (KILLS - 1)) for each in range(KILLS)}):
        out = tmp_path / str(kill_at) / "out"
        assert exit_code(spawn(forks, name, job, out, kill_at)[0]) == -signal.SIGKILL
        invoke(job.words(name, out=out))
        assert job.content(out) == job.content(whole), f"killed before write {kill_at}"
        assert names_beside(out) == names_beside(whole), "no temporary file is left"


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN_WRITERS)
def test_a_command_that_is_started_twice_helps_waits_or_is_refused(name, job, forks, tmp_path):
    out, barrier = tmp_path / "twice" / "out", forks.Barrier(2)
    processes = [spawn(forks, name, job, out, barrier=barrier)[0] for _ in range(2)]
    assert sorted(map(exit_code, processes)) in ([0, 0], [0, 2])
    invoke(job.words(name, out=(alone := tmp_path / "alone" / "out")))
    assert job.content(out) == job.content(alone)
    assert "already done" in invoke(job.words(name, out=out)).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kill_at", [1, 2, 3, None])
def test_a_repair_may_be_killed_or_started_twice(kill_at, jobs, forks, tmp_path):
    """`repair` has no --out, and changes a cache only by deleting from it."""
    job, out = jobs["cache"], tmp_path / "caches" / "out"
    invoke(job.words("cache", out=out))
    expected = job.content(out)
    os.truncate(job.files(out)[0], 100)
    if kill_at:
        assert exit_code(spawn(forks, "repair", job, out, kill_at)[0]) == -signal.SIGKILL
        run("repair", out)
    else:
        barrier = forks.Barrier(2)
        processes = [spawn(forks, "repair", job, out, barrier=barrier)[0] for _ in range(2)]
        assert list(map(exit_code, processes)) == [0, 0]
    invoke(job.words("cache", out=out))
    assert job.content(out) == expected and run("inspect", out)["ok"]
