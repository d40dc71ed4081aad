"""Runs in vLLM's environment: `vllm_logprobs.py INPUT_IDS MODEL...` prints one line of JSON.

For each model it gives the distribution after each token but the last, or else the error.
"""

import json
import sys

from vllm import SamplingParams
from vllm_forks import in_fork, small_engine


def logprobs(model):
    engine = small_engine(model, max_logprobs=-1, max_num_seqs=1)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
    (output,) = engine.generate({"prompt_token_ids": json.loads(sys.argv[1])}, sampling)
    return [[row[id_].logprob for id_ in range(len(row))] for row in output.prompt_logprobs[1:]]


print(json.dumps({model: in_fork(logprobs, model) for model in sys.argv[2:]}))
