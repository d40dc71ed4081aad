"""Run the real llama.cpp, vLLM and transformers 4, each in a process of its own and on loopback only."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from cachepipe.engines.server import SHARING_FLAG
from tests.commands import arguments, free_port, wait_until

HERE = Path(__file__).parent
INSTALLED = Path(os.environ.get("CACHEPIPE_TEST_ENGINES", ""))
ON_A_CPU = {"enforce_eager": True, "kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.1}
POOLING = ["--runner", "pooling", "--convert", "embed", "--pooler-config", '{"task": "token_embed"}']
SHARING = [*SHARING_FLAG.split(), "--block-size", "32"]
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LlamaServer:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with _OPENER.open(request, timeout=120) as response:
            return json.load(response)

    def is_ready(self):
        with suppress(OSError):
            return self.ask("/health")["status"] == "ok"

    def logprobs(self, input_ids, vocab_size):
        """[T, V]: its whole distribution after each token. A request gives only that of the last."""
        rows = torch.full((len(input_ids), vocab_size), -100.0, dtype=torch.float64)
        for length, row in enumerate(rows, 1):
            # It reports nothing for a token that is half a character, so it is made to draw a letter.
            options = {"n_predict": 1, "n_probs": vocab_size, "grammar": 'root ::= "a"'}
            reply = self.ask("/completion", prompt=input_ids[:length], **options)
            entries = reply["completion_probabilities"][0]["top_logprobs"]
            row[[entry["id"] for entry in entries]] = torch.tensor([entry["logprob"] for entry in entries]).double()
        return rows.clamp(min=-100)


@contextmanager
def llama_server(model):
    port = free_port()
    words = [INSTALLED / "llama/bin/llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    words += ["--threads", "1", "--ctx-size", "512", "--parallel", "1", "--offline", "--no-warmup", "--jinja"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        server = LlamaServer(port)
        try:
            wait_until(lambda: process.poll() is not None or server.is_ready())
            assert process.poll() is None, (log.seek(0), log.read()[-3000:])
            yield server
        finally:
            process.kill()


def vllm_python(*variables):
    """The words that start Python in vLLM's environment. `variables` are words for `env`, and override env.sh."""
    return [
        "bash",
        "-c",
        '. "$0" && exec env "$@"',
        HERE / "vllm-cpu/env.sh",
        *variables,
        INSTALLED / "vllm/bin/python",
    ]


def in_vllm(model, **request):
    """Run `ask_vllm.py` on a model's folder, and return its answer."""
    return answer_of([*vllm_python(), HERE / "ask_vllm.py", model, json.dumps(request)], {"HF_HUB_OFFLINE": "1"})


def logprobs_in_vllm(models, input_ids):
    """Map each model's folder to its distributions [T - 1, V] as lists, or to the error that vLLM raised."""
    words = [*vllm_python(), HERE / "vllm_logprobs.py", json.dumps(input_ids), *models]
    return answer_of(words, {"HF_HUB_OFFLINE": "1"})


def layers_in_vllm(models, input_ids):
    """Run `vllm_layers.py`. Maps each model's folder to None, or to the error that vLLM raised."""
    words = [*vllm_python(), HERE / "vllm_layers.py", json.dumps(input_ids), *models]
    return answer_of(words, {"HF_HUB_OFFLINE": "1"})


def drafts_in_vllm(requests):
    """Map each name to what `vllm_drafts.py` answers to its request, or to the error that vLLM raised."""
    return answer_of([*vllm_python(), HERE / "vllm_drafts.py", json.dumps(requests)], {"HF_HUB_OFFLINE": "1"})


def start_with_vllm(command, *, variables=(), script=("-m", "cachepipe"), set=None, **flags):
    """Start a command of ours with `--engine vllm`."""
    words = arguments(command, engine="vllm", json=True, set={"teacher.vllm": ON_A_CPU} | (set or {}), **flags)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen([*vllm_python(*variables), *script, *words], **pipes)


class VllmServer:
    """`vllm serve`, which can be killed and started again on the same port."""

    def __init__(self, model, *flags, variables=()):
        self.port, self._words, self._variables = free_port(), [model, *flags], variables
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        words = [
            *vllm_python(*self._variables),
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            *self._words,
            "--dtype",
            "float32",
        ]
        words += ["--host", "127.0.0.1", "--port", str(self.port), "--max-model-len", "512", "--enforce-eager"]
        words += [f"--{key}={ON_A_CPU[key]}" for key in ("kv_cache_memory_bytes", "gpu_memory_utilization")]
        with tempfile.TemporaryFile("w+") as log:
            self._process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            try:
                wait_until(lambda: self._process.poll() is not None or self._is_ready(), seconds=400)
                assert self._process.poll() is None, (log.seek(0), log.read()[-6000:])
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _is_ready(self):
        time.sleep(0.2)
        with suppress(OSError), _OPENER.open(self.url + "/health", timeout=10):
            return True


def in_transformers_4(folders, text):
    """For each folder, the token ids of a chat about `text` and the logits on them, as transformers 4 sees it."""
    script = """
import json, sys, torch
sys.modules |= dict.fromkeys(["torchao", "peft", "kernels", "compressed_tensors"])  # these need transformers 5
import transformers
assert transformers.__version__.startswith("4.")
answers = []
for folder in sys.argv[2:]:
    chat = [{"role": "user", "content": sys.argv[1]}]
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answers.append([ids, model(torch.tensor([ids])).logits[0].tolist()])
print(json.dumps(answers))
"""
    return answer_of([sys.executable, "-c", script, text, *folders], {"PYTHONPATH": str(INSTALLED / "transformers-4")})


def mean_kl(expected_logits, found_logprobs):
    expected = expected_logits.double().log_softmax(-1)
    return (expected.exp() * (expected - found_logprobs)).sum(-1).mean().item()


def answer_of(words, variables):
    ran = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0, ran.stdout[-3000:] + ran.stderr[-6000:]
    return json.loads(next(line for line in reversed(ran.stdout.splitlines()) if line.startswith(("{", "[["))))
