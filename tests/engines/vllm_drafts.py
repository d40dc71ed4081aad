"""Runs in vLLM's environment: `vllm_drafts.py REQUESTS` prints one line of JSON.

For each request it gives the greedy replies, the draft's counters and every state that reached the draft's lm_head, or
else the error. `command` is a `vllm serve` command, which vLLM's own parser reads.
"""

import json
import shlex
import sys

from vllm import EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_forks import in_fork, small_engine

from cachepipe.engines.vllm_cpu_drafts import correct_key_norm

PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
PARSER.add_argument("--host")


def drafted(command, prompts, max_tokens):
    _, _, teacher, *flags = shlex.split(command)
    given, states = PARSER.parse_args(flags), []
    options = {"speculative_config": dict(given.speculative_config), "model_impl": given.model_impl}
    engine = small_engine(teacher, disable_log_stats=False, max_num_seqs=len(prompts), **options)

    def watch(worker):
        draft = worker.get_draft_model()
        assert given.speculative_config["method"] == "eagle3" or correct_key_norm(worker)
        draft.logits_processor.register_forward_pre_hook(
            lambda _, inputs: states.extend(inputs[1].tolist() if inputs[0] is draft.lm_head else [])
        )

    engine.collective_rpc(watch)
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    outputs = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling)
    counters = {
        metric.name.removeprefix("vllm:spec_decode_"): metric.values if hasattr(metric, "values") else metric.value
        for metric in engine.get_metrics()
        if metric.name.startswith("vllm:spec_decode_num")
    }
    return {"replies": [list(each.outputs[0].token_ids) for each in outputs], "counters": counters, "states": states}


print(json.dumps({name: in_fork(drafted, **request) for name, request in json.loads(sys.argv[1]).items()}))
