"""`python student_engine_faults.py JOBS`: run several `rounds` commands in one process, each with a fault or none.

JOBS is a JSON list of [fault, the command's words]. Prints a list of each command's exit code and log.
"""

import json
import sys
from unittest.mock import patch

import torch
from click.testing import CliRunner

from cachepipe.cli.main import main
from cachepipe.core.documents import Tokenized
from cachepipe.engines.vllm_engine import VllmEngine
from cachepipe.on_policy import student_engine
from cachepipe.on_policy.loader import OnPolicyLoader

SAMPLE, WRITE = OnPolicyLoader._sample, student_engine.write_for_engine


def compared(self, questions, eos_ids):
    """Require the engine's replies to be the greedy ones of the model that is being trained."""
    replies, longest = SAMPLE(self, questions, eos_ids), self._spec.recipe.sample.max_new_tokens
    prompts = [Tokenized.prompt(each.prompt) for each in questions]
    own = self._objective.greedy_replies(prompts, longest, in_lockstep=False)
    assert [each.ids.tolist() for each in replies] == [each.tolist() for each in own]
    print("compared after step", self._objective.step, file=sys.stderr)
    return replies


def write_other_model(student, weights, *arguments):
    name = "model.norm.weight"
    WRITE(student, weights | {name: torch.full(weights[name].shape, 3.0)}, *arguments)


FAULTS = {
    "none": patch.object(OnPolicyLoader, "_sample", compared),
    "stale": patch.object(VllmEngine, "reload", lambda *_: None),
    "other model": patch.object(student_engine, "write_for_engine", write_other_model),
}

if __name__ == "__main__":
    results = []
    for fault, words in json.loads(sys.argv[1]):
        with FAULTS[fault]:
            result = CliRunner().invoke(main, words, catch_exceptions=False)
        results.append([result.exit_code, result.stderr])
    print(json.dumps(results))
