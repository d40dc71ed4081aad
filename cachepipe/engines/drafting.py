"""Find the engines that can serve a teacher with a draft, and the commands that start them."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from cachepipe.cache.format.records import TeacherBuild, TeacherRecord
from cachepipe.config.models import DraftMethod
from cachepipe.config.teacher import TeacherSettings
from cachepipe.errors import InputError
from cachepipe.models.introspection import text_config
from cachepipe.models.loading import ModelSource


def _classes(text_models: str, others: str) -> frozenset[str]:
    return frozenset(
        [f"{name}ForCausalLM" for name in text_models.split()]
        + [f"{name}ForConditionalGeneration" for name in others.split()]
    )


# The architectures for which an engine's own implementation hands out the states that a draft reads.
VLLM_NATIVE = _classes(
    "Afmoe Apertus Cohere2Moe Deepseek DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Ernie4_5 Gemma4 Glm5Next GlmMoeDsa "
    "GptOss Granite GraniteMoe GraniteMoeShared InternLM3 KimiLinear Laguna Llama Llama4 MiMo MiMoV2 MiMoV2Flash "
    "MiniCPM MiniMaxM2 MiniMaxM3Sparse Ministral3 Mistral NemotronH Phi3 Plamo3 Qwen2 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 "
    "Qwen3_5Moe",
    "Exaone4_5_ Gemma4 Gemma4Unified Glm5Next KimiK25 KimiK3 Llama4 Llava MiniMaxM3Sparse Mistral3 Qwen2_5_VL Qwen3VL "
    "Qwen3VLMoe Qwen3_5 Qwen3_5Moe",
)
_SGLANG = _classes(
    "BailingMoeV2 DeepseekV2 DeepseekV3 Gemma3 Gemma4 Glm4Moe Glm4MoeLite GptOss Llama Mistral Qwen2 Qwen3 Qwen3Moe",
    "Gemma3 Gemma4 Llama4 Qwen2_5_VL",
)
_FAILS_IN_BACKEND = {"GPT2LMHeadModel"}  # there vLLM does not load the attention's biases
_ATTENTION = {"full_attention", "sliding_attention"}


def teacher_build(source: ModelSource) -> TeacherBuild:
    """Read the properties of a teacher's architecture that decide how an engine serves it."""
    model, config = source.meta_model, source.config
    is_text_only = config.get_text_config(decoder=True) is config
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in model.modules())  # as Mamba and its hybrids are
    only_attends = set(getattr(config, "layer_types", None) or ()) <= _ATTENTION and not is_recurrent
    return TeacherBuild(
        architecture=(config.architectures or [type(model).__name__])[0],
        blocks=getattr(text_config(model), "num_hidden_layers", 0),
        plain_attention=bool(is_text_only and only_attends and model.is_backend_compatible()),
        remote_code=source.settings.trust_remote_code,
        adapter=bool(source.adapter_base),
    )


def drafting_engines(build: TeacherBuild, method: DraftMethod, layers: Sequence[int]) -> dict[str, list[str]]:
    """Map each engine that serves a draft of these blocks of the teacher to the flags that it needs for that."""
    engines: dict[str, list[str]] = {}
    if build.architecture in VLLM_NATIVE:
        engines["vllm"] = []
    elif build.plain_attention and build.architecture not in _FAILS_IN_BACKEND:
        engines["vllm"] = ["--model-impl", "transformers"]  # that runs transformers' own code, and taps any block
    if method != "eagle3":  # how SGLang reads a block draft has not been checked
        return engines
    # SGLang taps a state as it enters the next block, so never the last. It skips the draft's projection of a single
    # state. For DeepSeek, it takes a list that does not start at 1 to name the blocks that the states enter.
    is_misread = build.architecture.startswith("Deepseek") and min(layers) != 1
    if build.architecture in _SGLANG and len(layers) > 1 and max(layers) < build.blocks - 1 and not is_misread:
        engines["sglang"] = []
    return engines


def may_scale_embeddings(build: TeacherBuild | None, method: DraftMethod) -> bool:
    """Return whether a draft would be served wrongly if its embeddings were exactly its teacher's.

    vLLM then gives it the teacher's embedding layer. In transformers' code, that layer may scale its output, as Gemma's
    does. EAGLE 3 normalises its embeddings, but a block draft starts its residual stream with them.
    """
    return method != "eagle3" and not (build and build.architecture in VLLM_NATIVE)


def unshared(embeddings: Tensor) -> Tensor:
    """Change one value, by little but by more than bf16 rounds away, so that vLLM keeps the draft's own embeddings."""
    changed = embeddings.clone()
    changed[0, 0] += embeddings[:, 0].abs().max() / 32
    return changed


def require_drafting_engine(
    name: str, build: TeacherBuild, method: DraftMethod, layers: Sequence[int], *, cure: str
) -> None:
    """Refuse a teacher, or a choice of its blocks, if no engine could serve the draft."""
    if drafting_engines(build, method, layers):
        return
    if method != "eagle3":
        raise InputError(f"vLLM does not serve {name}, a {build.architecture}, with a {method} draft. {cure}")
    if build.architecture in _SGLANG:
        raise InputError(
            f"Only SGLang serves a {build.architecture} with a draft, and it would not read the blocks "
            f"{', '.join(map(str, layers))} correctly. Choose at least two blocks, start at 1, and leave out the last."
        )
    raise InputError(f"Neither vLLM nor SGLang serves {name}, a {build.architecture}, with an EAGLE 3 draft. {cure}")


def serve_commands(
    teacher: TeacherRecord, method: DraftMethod, layers: Sequence[int], draft: str, depth: int
) -> dict[str, str]:
    """Return the shell command that serves the teacher with this draft, for each engine that does.

    A teacher whose `build` is unknown is taken to be one that the method's engines serve.
    """
    build = teacher.build
    unchecked: dict[str, list[str]] = {"vllm": [], "sglang": []} if method == "eagle3" else {"vllm": []}
    engines = drafting_engines(build, method, layers) if build else unchecked
    shared = ["--revision", teacher.revision] if teacher.revision else []
    shared += ["--trust-remote-code"] if build and build.remote_code else []
    changes = TeacherSettings.model_construct(engine="vllm", vllm=teacher.engine_changes).engine_changes()
    commands = {}
    if "vllm" in engines and not changes.keys() & {"hf_config_path", "model_weights"}:  # a cache keeps no such path
        words = ["vllm", "serve", teacher.name, *shared, *engines["vllm"]]
        words += [word for key, value in changes.items() for word in _vllm_flag(key, value)]
        speculation = json.dumps({"method": method, "model": draft, "num_speculative_tokens": depth})
        # By default it binds all addresses.
        commands["vllm"] = shlex.join([*words, "--host", "127.0.0.1", "--speculative-config", speculation])
    if "sglang" in engines and changes in ({}, {"quantization": "fp8"}):  # vLLM's other changes are its own
        words = ["python", "-m", "sglang.launch_server", "--model-path", teacher.name, *shared]
        words += ["--quantization", "fp8", "--speculative-draft-model-quantization", "unquant"] if changes else []
        words += ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", draft]
        words += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", "1"]
        commands["sglang"] = shlex.join([*words, "--speculative-num-draft-tokens", str(depth + 1)])
    return commands


def _vllm_flag(key: str, value: Any) -> list[str]:
    """Write an argument of vLLM's engine as its command line takes it."""
    flag = "--" + key.replace("_", "-")
    if isinstance(value, bool) or value in (None, []):
        return [flag] if value else []
    values = value if isinstance(value, list) else [value]
    return [flag, *(each if isinstance(each, str) else json.dumps(each) for each in values)]
