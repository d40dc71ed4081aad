"""Runs in vLLM's environment. Importing vLLM takes longer than running a tiny model, so each model runs in a fork."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm import LLM
from vllm.model_executor.models import registry

# vLLM would inspect each architecture in a new process, and so import itself again, only to leave CUDA uninitialised.
registry._run_in_subprocess = lambda inspect: inspect()


def small_engine(model, **options):
    sizes = {"max_model_len": 128, "kv_cache_memory_bytes": 128 << 20, "gpu_memory_utilization": 0.1}
    return LLM(model, dtype="float32", enforce_eager=True, **sizes, **options)


def in_fork(function, *arguments, **options):
    """Return the function's result, or else its error as text."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_or_error, function, *arguments, **options).result()


def _or_error(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception:
        return traceback.format_exc()
