"""Inference engines that run a model: vLLM as a library, or a vLLM or SGLang server.

base.py             `Engine`, the interface for hidden states and replies
vllm_engine.py      vLLM as a library
vllm_taps.py        runs inside vLLM's workers, and returns the states of chosen layers
vllm_cpu_drafts.py  runs inside vLLM's workers, and corrects a block draft on a CPU
vllm_middleware.py  runs inside a vLLM pooling server, and lets it read its prefix cache
prefix_cache.py     chooses how each text uses vLLM's prefix cache
server.py           a vLLM or SGLang server
chat_server.py      an OpenAI-compatible chat endpoint, which gives only text
connection.py       HTTP requests to a server
logprobs.py         converts top-k log-probabilities to targets
long_rope.py        which LongRoPE factors an engine uses
drafting.py         which engines can serve a teacher with a draft
"""
