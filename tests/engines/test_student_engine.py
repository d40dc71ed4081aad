"""`rounds --student-engine vllm`: the real vLLM samples, and takes the student's weights after each round."""

import json
import os
import re
import signal
import subprocess

import pytest
import torch

from tests import tiny
from tests.commands import arguments, finish, metrics, run, wait_until, weights
from tests.engines.engines import HERE, ON_A_CPU, answer_of, vllm_python
from tests.engines.teachers import PROMPTS, TEACHERS

pytestmark = pytest.mark.engines
IN_VLLM = {"rounds.student_engine": "vllm", "rounds.vllm": ON_A_CPU}


@pytest.fixture(scope="module")
def job(saved, tmp_path_factory):
    student = saved(seed=1, tie_word_embeddings=True, **TEACHERS["llama"])
    data = tiny.write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", PROMPTS)
    flags = {"teacher": saved(), "student": student, "data": data, "eval_fraction": 0, "max_new_tokens": 3}
    return flags | {"rounds": 3, "prompts": 2, "lr": 1e-2}


@pytest.fixture(scope="module")
def outcomes(job, tmp_path_factory):
    """Several runs in one process, since importing vLLM takes longer than any of them."""
    folder, greedy = tmp_path_factory.mktemp("runs"), IN_VLLM | {"sample.temperature": 0}
    cases = {
        "whole": ("none", {"set": greedy}),
        "lora": ("none", {"set": greedy, "lora_rank": 4}),
        "stale": ("stale", {"set": greedy | {"student.dtype": "bf16"}, "lr": 1e-5}),
        "other model": ("other model", {"set": greedy}),
    }
    jobs = [[fault, arguments("rounds", out=folder / name, **job | flags)] for name, (fault, flags) in cases.items()]
    answers = answer_of([*vllm_python(), HERE / "student_engine_faults.py", json.dumps(jobs)], {})
    return {name: (folder / name, *answer) for name, answer in zip(cases, answers, strict=True)}


@pytest.mark.parametrize(("name", "flags"), [("whole", {}), ("lora", {"lora_rank": 4})])
def test_greedy_replies_after_each_update_are_the_trainers_own(outcomes, job, tmp_path, name, flags):
    out, code, log = outcomes[name]
    assert code == 0, log
    assert re.findall(r"compared after step (\d)", log) == ["0", "1", "2"]
    run("rounds", out=tmp_path, set={"sample.temperature": 0}, **job | flags)
    assert [each["loss"] for each in metrics(out)] == pytest.approx(
        [each["loss"] for each in metrics(tmp_path)], rel=1e-3
    )


@pytest.mark.parametrize(
    ("name", "message"), [("stale", "vLLM is stale"), ("other model", "does not serve the student")]
)
def test_an_engine_with_other_weights_is_an_error(outcomes, name, message):
    _, code, log = outcomes[name]
    assert (code, message in log) == (1, True), log


def test_a_sharded_run_resumes_after_a_kill(job, tmp_path):
    settings = IN_VLLM | {"train.parallel": "fsdp", "rounds.sparse": True}
    words = arguments(
        "rounds", out=tmp_path, workers=2, save_every=1, loss="reverse_kl", set=settings, **job | {"rounds": 4}
    )
    words = [*vllm_python("VLLM_ENABLE_V1_MULTIPROCESSING=1"), "-m", "cachepipe", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    first = subprocess.Popen(words, **pipes)
    wait_until(lambda: (tmp_path / "rounds-cache/student-2").exists(), first, seconds=400)
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    assert "Resuming after step 2" in finish(subprocess.Popen(words, **pipes)).err
    assert [each["step"] for each in metrics(tmp_path)] == [1, 2, 3, 4]
    assert max(each["policy_gap"] for each in metrics(tmp_path)) < 3e-3
    assert not torch.equal(
        *(each["model.norm.weight"] for each in (weights(tmp_path), tiny.load(job["student"]).state_dict()))
    )
