"""Inference engines that run a model for us: vLLM in this process, or a vLLM or SGLang server."""
