"""Each function's keywords, which are also its command's flags.

Do not edit: `python -m docs.generate` writes this file from `config/commands.py` and the settings' fields.
`All...Keywords` adds the keyword that decides a function's return type, which its overloads declare themselves.
"""
# ruff: noqa: E501
# fmt: off

from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

from cachepipe.api.flags import Flag, Location, Manifest, RecipeKeywords, Source

Tool = Literal["distillkit", "easydistill", "vllm"]


class DemoKeywords(TypedDict, total=False):
    out: Annotated[Location | None, Flag("The folder for everything that the demo writes. [default: runs/demo]", str, "OUT")]


class DistillKeywords(RecipeKeywords, total=False):
    teacher: Annotated[Location | None, Flag("The teacher: a Hub id, a local folder, or a model's name on --server.", str, "TEACHER")]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    server: Annotated[Location | None, Flag("The URL of a chat endpoint that writes the replies. The student then learns from the text alone.", str, "SERVER")]
    student: Annotated[Location | None, Flag("The model to train: a Hub id or a local folder.", str, "STUDENT")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings. Repeatable.", str, "DATA", multiple=True)]
    text_field: Annotated[str | None, Flag("The field or path that holds plain text, if it is not text.", str, "FIELD")]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    reply_field: Annotated[str | None, Flag("The field or path that holds the reply, if it is not completion or Alpaca's output.", str, "FIELD")]
    chat_template: Annotated[Location | None, Flag("A Jinja file to use in place of the tokenizer's chat template. It runs in a sandbox.", str, "TEMPLATE")]
    learn: Annotated[Literal["assistant", "last", "each", "everything"] | None, Flag("The turns that get a loss: all assistant turns, the last, each as its own document, or everything. [default: assistant]", ("assistant", "last", "each", "everything"))]
    shuffle: Annotated[bool | None, Flag("Take the rows in a seeded random order. A Hub data set is shuffled within windows of 10,000 rows.", bool)]
    skip_bad_rows: Annotated[bool | None, Flag("Skip broken rows and count them as bad_row, instead of stopping at the first.", bool)]
    max_length: Annotated[int | None, Flag("The maximum tokens per document. Longer text is split into windows, and a longer chat is truncated. [default: 2048]", int, "N")]
    max_rows: Annotated[int | None, Flag("Use only this many rows, counted after mixing and shuffling and before any are dropped.", int, "N")]
    eval_fraction: Annotated[float | None, Flag("The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts.", float, "X")]
    out: Annotated[Location | None, Flag("A new folder for the model, the report and every step's work.", str, "OUT")]
    keep_replies: Annotated[bool | None, Flag("Learn the replies that the data already has, as in logs, instead of having the teacher write new ones.", bool)]
    on_policy: Annotated[int | None, Flag("Rounds of on-policy training to add. In each, the student answers every prompt and learns with reverse KL. [default: 0]", int, "N")]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]
    choices: Annotated[Location | Sequence[Location] | None, Flag("Allow only these replies, such as yes,no. Repeatable.", str, "A,B,C", multiple=True)]
    json_schema: Annotated[Location | None, Flag("A file with the JSON Schema that every reply must follow.", str, "FILE")]
    max_new_tokens: Annotated[int | None, Flag("The maximum tokens in a reply. By default all the room that the prompt leaves in --max-length.", int, "N")]
    temperature: Annotated[float | None, Flag("The temperature at which the teacher writes its replies: by default 0, which is greedy.", float, "X")]
    test: Annotated[Source | Sequence[Source] | None, Flag("A file of prompts on which to judge the student, in place of held-out rows of --data. Repeatable.", str, "FILE", multiple=True)]
    gold_field: Annotated[str | None, Flag("The field or path that holds the right answer.", str, "FIELD")]
    answer_pattern: Annotated[Location | None, Flag("A regular expression that extracts the answer from a longer reply.", str, "REGEX")]
    scorer: Annotated[Location | None, Flag("Your own function that scores a reply, as FILE:FUNCTION.", str, "FILE:FUNCTION")]
    layers: Annotated[int | None, Flag("The number of transformer blocks to keep.", int, "N")]
    mlp_size: Annotated[int | None, Flag("The number of neurons to keep in each MLP.", int, "N")]
    heads: Annotated[int | None, Flag("The number of query heads to keep per block. The key-value heads are reduced to a divisor of that number.", int, "N")]
    hidden_size: Annotated[int | None, Flag("The number of residual-stream channels to keep.", int, "N")]
    experts: Annotated[int | None, Flag("The number of routed experts to keep in each block of a mixture of experts.", int, "N")]
    steps: Annotated[int | None, Flag("The number of optimiser steps.", int, "N")]
    epochs: Annotated[int | None, Flag("Passes over the data: by default 1, and up to 5 for little data.", int, "N")]
    max_tokens: Annotated[int | str | None, Flag("Stop after this many tokens, such as \"10B\". Prompt tokens count too.", str, "N")]
    batch_tokens: Annotated[int | None, Flag("Tokens per step: by default as in train, and for little data enough for about 64 steps.", int, "N")]
    lr: Annotated[float | None, Flag("The peak learning rate. For a quantised copy of its teacher, the default is 1e-5 at 4 bits, and 2e-6 at 8.", float, "X")]
    ce_weight: Annotated[float | None, Flag("The weight of cross-entropy on the teacher's replies, beside forward KL: by default 0.5.", float, "X")]
    quantize: Annotated[Literal["int4", "int8", "fp8", "nvfp4", "mxfp4"] | None, Flag("Use quantisation-aware training for the blocks' linear layers and experts, and export them quantised. With fp8, nvfp4 or mxfp4, their activations are quantised too.", ("int4", "int8", "fp8", "nvfp4", "mxfp4"))]
    weight_only: Annotated[bool | None, Flag("Quantise only the weights, and leave the activations in floats.", bool)]
    lora_rank: Annotated[int | None, Flag("Train LoRA adapters of this rank, in place of the full weights.", int, "N")]
    seed: Annotated[int | None, Flag("Seeds the data order, new weights and dropout. [default: 0]", int, "N")]
    workers: Annotated[int | None, Flag("Processes on this node: by default one per GPU, or one on a CPU.", int, "N")]


class AllDistillKeywords(DistillKeywords, total=False):
    dry_run: Annotated[bool | None, Flag("Check the models, the data and the settings, and list the steps, without loading any weights.", bool)]


class CacheKeywords(RecipeKeywords, total=False):
    teacher: Annotated[Location | None, Flag("The model: a Hub id or a local folder.", str, "TEACHER")]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    server: Annotated[Location | None, Flag("The URL of a vLLM or SGLang server, or for sample of any chat endpoint. Put its key in CACHEPIPE_API_KEY.", str, "SERVER")]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings. Repeatable.", str, "DATA", multiple=True)]
    text_field: Annotated[str | None, Flag("The field or path that holds plain text, if it is not text.", str, "FIELD")]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    reply_field: Annotated[str | None, Flag("The field or path that holds the reply, if it is not completion or Alpaca's output.", str, "FIELD")]
    chat_template: Annotated[Location | None, Flag("A Jinja file to use in place of the tokenizer's chat template. It runs in a sandbox.", str, "TEMPLATE")]
    learn: Annotated[Literal["assistant", "last", "each", "everything"] | None, Flag("The turns that get a loss: all assistant turns, the last, each as its own document, or everything. [default: assistant]", ("assistant", "last", "each", "everything"))]
    shuffle: Annotated[bool | None, Flag("Take the rows in a seeded random order. A Hub data set is shuffled within windows of 10,000 rows.", bool)]
    skip_bad_rows: Annotated[bool | None, Flag("Skip broken rows and count them as bad_row, instead of stopping at the first.", bool)]
    max_length: Annotated[int | None, Flag("The maximum tokens per document. Longer text is split into windows, and a longer chat is truncated. [default: 2048]", int, "N")]
    max_rows: Annotated[int | None, Flag("Use only this many rows, counted after mixing and shuffling and before any are dropped.", int, "N")]
    eval_fraction: Annotated[float | None, Flag("The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts.", float, "X")]
    out: Annotated[Location | None, Flag("The cache's folder or URL.", str, "OUT")]
    max_tokens: Annotated[int | str | None, Flag("Cache about this many tokens, such as \"10B\". The number of rows is estimated from a sample.", str, "N")]
    top_k: Annotated[int | None, Flag("K, the budget of stored entries per token, shared by the top tokens and any samples from the tail. [default: 64]", int, "N")]
    tail: Annotated[Literal["sample", "bucket"] | None, Flag("How the tail is stored: sample draws from it without bias, and bucket keeps only its total mass. [default: sample]", ("sample", "bucket"))]
    temperature: Annotated[float | None, Flag("The temperature at which the targets are captured. [default: 1.0]", float, "X")]
    exact: Annotated[bool | None, Flag("Store the teacher's final hidden states and lm_head, which give the full distribution.", bool)]
    tokens_only: Annotated[bool | None, Flag("Store the documents without running a teacher.", bool)]
    like: Annotated[Manifest | None, Flag("Score the documents of this cache, with their masks and splits, in place of --data.", str, "LIKE")]
    reuse: Annotated[Manifest | None, Flag("An older cache of the same teacher and targets. Its documents are copied, and only the rest are scored.", str, "REUSE")]
    hidden: Annotated[int | str | Sequence[int | str] | None, Flag("Layers whose hidden states to store: embed, a block's number or final, such as embed,1,9,final. Repeatable.", str, "HIDDEN", multiple=True)]
    for_draft: Annotated[bool | Literal["eagle3", "dspark", "dflash"] | None, Flag("Also store the hidden states that this method of cachepipe draft reads, in 2 bits. Alone it means eagle3.", ("eagle3", "dspark", "dflash"), bare="eagle3")]
    workers: Annotated[int | None, Flag("Worker processes on this node: by default one per GPU, or one on a CPU.", int, "N")]
    unit_rows: Annotated[int | None, Flag("Source rows per unit, which is the piece of work that is committed at once. By default from a sample.", int, "N")]
    shard_size: Annotated[int | str | None, Flag("The maximum size of a shard, such as \"500MB\". A larger document gets its own shard. [default: 512MiB]", str, "SIZE")]
    nodes: Annotated[int | None, Flag("The number of nodes that write the cache. By default taken from torchrun or Slurm.", int, "N")]
    node_rank: Annotated[int | None, Flag("This node's rank, counted from 0.", int, "N")]
    publish: Annotated[Location | None, Flag("Copy the finished manifest to this .json file, or into this folder.", str, "PUBLISH")]
    batch_tokens: Annotated[int | None, Flag("Tokens per forward pass: by default 16,384 on a GPU, and 2,048 on a CPU or in a request to an engine.", int, "N")]
    gpus: Annotated[int | None, Flag("With --dry-run, plan for this many GPUs of 80 GB. This machine does not need to have them.", int, "N")]


class AllCacheKeywords(CacheKeywords, total=False):
    dry_run: Annotated[bool | None, Flag("Estimate the cache's tokens, size and time from a sample, and write nothing.", bool)]


class InspectKeywords(RecipeKeywords, total=False):
    quick: Annotated[bool | None, Flag("Check only the records, and the presence and size of each file.", bool)]
    show: Annotated[int | None, Flag("Print this document, counted from 0, with the teacher's likeliest tokens.", int, "N")]
    html: Annotated[Location | None, Flag("Write a self-contained HTML report to this file.", str, "HTML")]


class SelectKeywords(RecipeKeywords, total=False):
    out: Annotated[Location | None, Flag("The new cache's folder or URL.", str, "OUT")]
    source: Annotated[Location | Sequence[Location] | None, Flag("Keep only the documents of these sources, such as chats.jsonl or web-*. Repeatable.", str, "SOURCE", multiple=True)]
    without: Annotated[Location | Sequence[Location] | None, Flag("Drop documents that share 13 consecutive words with a row of this file, such as a benchmark. Repeatable.", str, "WITHOUT", multiple=True)]
    max_length: Annotated[int | None, Flag("Truncate documents to this many tokens.", int, "N")]
    max_tokens: Annotated[int | str | None, Flag("Keep a random sample of at most this many tokens, such as \"1B\". Prompt tokens count too.", str, "N")]
    seed: Annotated[int | None, Flag("Seeds the random sample of --max-tokens. [default: 0]", int, "N")]
    drop_context: Annotated[bool | None, Flag("Remove the context that only the teacher saw. The targets stay unchanged.", bool)]
    workers: Annotated[int | None, Flag("Worker processes: by default one.", int, "N")]
    publish: Annotated[Location | None, Flag("Copy the finished manifest to this .json file, or into this folder.", str, "PUBLISH")]


class TrainKeywords(RecipeKeywords, total=False):
    manifest: Annotated[Manifest | Sequence[Manifest] | None, Flag("A cache to train from: a manifest file, a folder or a URL. Repeatable.", str, "MANIFEST", multiple=True)]
    student: Annotated[Location | None, Flag("The model: a Hub id or a local folder.", str, "STUDENT")]
    out: Annotated[Location | None, Flag("The run's folder.", str, "OUT")]
    steps: Annotated[int | None, Flag("The number of optimiser steps.", int, "N")]
    epochs: Annotated[int | None, Flag("The number of passes over the cache: by default 1, unless the length is given in steps or tokens.", int, "N")]
    max_tokens: Annotated[int | str | None, Flag("Stop after this many tokens, such as \"10B\". Prompt tokens count too.", str, "N")]
    batch_tokens: Annotated[int | None, Flag("A step takes documents until it has this many tokens: by default 16,384, more on many GPUs, and less for a short run unless --steps is given.", int, "N")]
    loss: Annotated[Literal["forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl"] | None, Flag("The divergence to minimise. forward_kl is KL(teacher, student). [default: forward_kl]", ("forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl"))]
    temperature: Annotated[float | None, Flag("The temperature of the divergence: by default the cache's. Only an exact cache allows a different one.", float, "X")]
    ce_weight: Annotated[float | None, Flag("The weight of cross-entropy on the text, from 0 to 1: by default 0, or 1 for a cache without targets.", float, "X")]
    keep_layers: Annotated[int | str | Sequence[int | str] | None, Flag("Keep only these transformer blocks, counted from 0, such as 0,2,4. Repeatable.", str, "LAYERS", multiple=True)]
    quantize: Annotated[Literal["int4", "int8", "fp8", "nvfp4", "mxfp4"] | None, Flag("Use quantisation-aware training for the blocks' linear layers and experts, and export them quantised. With fp8, nvfp4 or mxfp4, their activations are quantised too.", ("int4", "int8", "fp8", "nvfp4", "mxfp4"))]
    weight_only: Annotated[bool | None, Flag("Quantise only the weights, and leave the activations in floats.", bool)]
    lora_rank: Annotated[int | None, Flag("Train LoRA adapters of this rank, in place of the full weights.", int, "N")]
    lr: Annotated[float | None, Flag("The peak learning rate. For a quantised copy of its teacher, the default is 1e-5 at 4 bits, and 2e-6 at 8.", float, "X")]
    micro_batch_tokens: Annotated[int | None, Flag("Tokens per forward pass, where a token of a shared prefix counts as 1/8. By default 1,024 to 8,192 on a CPU, and chosen from the memory on a GPU.", int, "N")]
    seed: Annotated[int | None, Flag("Seeds the data order, new weights and dropout. [default: 0]", int, "N")]
    workers: Annotated[int | None, Flag("Processes on this node: by default one per GPU, or one on a CPU.", int, "N")]
    save_every: Annotated[int | None, Flag("Steps between checkpoints. With 0, save only at the end of each epoch and when stopped. [default: 500]", int, "N")]
    eval_every: Annotated[int | None, Flag("Steps between evaluations: by default 500, and fewer in a short run. With 0, only at the start and the end.", int, "N")]
    skip_document: Annotated[Location | Sequence[Location] | None, Flag("A document to leave out of training, by its name in messages, such as chats.jsonl:12. Repeatable.", str, "DOCUMENT", multiple=True)]
    combine: Annotated[Literal["join", "mix"] | None, Flag("How to use several caches: join several teachers of the same documents, or mix different data.", ("join", "mix"))]
    weight: Annotated[float | Sequence[float] | None, Flag("One weight per cache, in order. By default equal for join, and proportional to size for mix. Repeatable.", float, "X", multiple=True)]
    follow: Annotated[bool | None, Flag("Start training while the cache is still being written. Needs a length in steps or tokens.", bool)]
    gpus: Annotated[int | None, Flag("With --dry-run, plan for this many GPUs of 80 GB. This machine does not need to have them.", int, "N")]


class AllTrainKeywords(TrainKeywords, total=False):
    dry_run: Annotated[bool | None, Flag("Report the steps, disk space and memory that the run needs, without loading any weights.", bool)]


class EvalKeywords(RecipeKeywords, total=False):
    manifest: Annotated[Manifest | Sequence[Manifest] | None, Flag("The cache to evaluate on: a manifest file, a folder or a URL. By default the recipe's train.manifests. Repeatable.", str, "MANIFEST", multiple=True)]
    depth: Annotated[int | None, Flag("For drafts, the most speculative tokens: by default as many as each draft was trained for.", int, "N")]
    teacher: Annotated[Location | None, Flag("Also run this teacher, and measure against its full distribution. With --generate, it answers too.", str, "TEACHER")]
    generate: Annotated[bool | None, Flag("Have each student answer the prompts, and judge its answers.", bool)]
    split: Annotated[Literal["eval", "train", "all"] | None, Flag("The documents to evaluate on. With --data, it applies to the rows that have a split field. [default: eval]", ("eval", "train", "all"))]
    max_tokens: Annotated[int | None, Flag("Stop after this many loss tokens.", int, "N")]
    by: Annotated[Literal["source", "document"] | None, Flag("Also report the metrics per source or per document, worst first.", ("source", "document"))]
    max_groups: Annotated[int | None, Flag("With --by, report only this many groups.", int, "N")]
    html: Annotated[Location | None, Flag("Write a self-contained HTML report to this file. It also shows the worst documents and answers.", str, "HTML")]
    temperature: Annotated[float | None, Flag("The temperature of the divergence: by default the cache's. Only an exact cache allows a different one.", float, "X")]
    micro_batch_tokens: Annotated[int | None, Flag("Tokens per forward pass, where a token of a shared prefix counts as 1/8. By default 1,024 to 8,192 on a CPU, and chosen from the memory on a GPU.", int, "N")]
    max_prompts: Annotated[int | None, Flag("Answer only this many prompts, from the start: by default all in eval, and 256 in training.", int, "N")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file of prompts to answer, in place of the cache's held-out prompts. Repeatable.", str, "DATA", multiple=True)]
    max_new_tokens: Annotated[int | None, Flag("The maximum tokens in a reply: by default twice the teacher's longest reply, or 512 if that is unknown.", int, "N")]
    gold_field: Annotated[str | None, Flag("The field or path that holds the right answer.", str, "FIELD")]
    answer_pattern: Annotated[Location | None, Flag("A regular expression that extracts the answer from a longer reply.", str, "REGEX")]
    scorer: Annotated[Location | None, Flag("Your own function that scores a reply, as FILE:FUNCTION.", str, "FILE:FUNCTION")]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    reply_field: Annotated[str | None, Flag("The field or path that holds the reply, if it is not completion or Alpaca's output.", str, "FIELD")]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    server: Annotated[Location | None, Flag("The URL of a vLLM or SGLang server, or for sample of any chat endpoint. Put its key in CACHEPIPE_API_KEY.", str, "SERVER")]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]


class AllEvalKeywords(EvalKeywords, total=False):
    student: Annotated[Location | Sequence[Location] | None, Flag("A model, adapter, quantised export or draft, as a Hub id or a folder: by default the recipe's untrained student.model. Further students are compared with the first. Repeatable.", str, "STUDENT", multiple=True)]


class ExportKeywords(RecipeKeywords, total=False):
    out: Annotated[Location | None, Flag("A new folder or, for GGUF, a file whose name ends in .gguf.", str, "OUT")]
    checkpoint: Annotated[Literal["final", "best", "latest"] | None, Flag("The model to export. By default final for a finished run, and otherwise the latest good checkpoint.", ("final", "best", "latest"))]
    format: Annotated[Literal["hf", "gguf", "compressed-tensors"] | None, Flag("By default gguf if out ends in .gguf, and otherwise hf. compressed-tensors needs --quantize.", ("hf", "gguf", "compressed-tensors"))]
    dtype: Annotated[Literal["bf16", "fp16", "fp32", "q8_0", "q4_0"] | None, Flag("By default the student's published dtype, or fp32 if that loses too much. q8_0 and q4_0 are for GGUF, where a quantised student defaults to the type that it was trained for.", str, "[bf16|fp16|fp32|q8_0|q4_0]")]


class SampleKeywords(RecipeKeywords, total=False):
    student: Annotated[Location | None, Flag("The student that answers: a Hub id or a folder.", str, "STUDENT")]
    teacher: Annotated[Location | None, Flag("The teacher that answers, in place of a student: a Hub id or a folder.", str, "TEACHER")]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    server: Annotated[Location | None, Flag("The URL of a vLLM or SGLang server, or for sample of any chat endpoint. Put its key in CACHEPIPE_API_KEY.", str, "SERVER")]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]
    choices: Annotated[Location | Sequence[Location] | None, Flag("Allow only these replies, such as yes,no. Repeatable.", str, "A,B,C", multiple=True)]
    json_schema: Annotated[Location | None, Flag("A file with the JSON Schema that every reply must follow.", str, "FILE")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings. Repeatable.", str, "DATA", multiple=True)]
    text_field: Annotated[str | None, Flag("The field or path that holds plain text, if it is not text.", str, "FIELD")]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    reply_field: Annotated[str | None, Flag("The field or path that holds the reply, if it is not completion or Alpaca's output.", str, "FIELD")]
    chat_template: Annotated[Location | None, Flag("A Jinja file to use in place of the tokenizer's chat template. It runs in a sandbox.", str, "TEMPLATE")]
    learn: Annotated[Literal["assistant", "last", "each", "everything"] | None, Flag("The turns that get a loss: all assistant turns, the last, each as its own document, or everything. [default: assistant]", ("assistant", "last", "each", "everything"))]
    shuffle: Annotated[bool | None, Flag("Take the rows in a seeded random order. A Hub data set is shuffled within windows of 10,000 rows.", bool)]
    skip_bad_rows: Annotated[bool | None, Flag("Skip broken rows and count them as bad_row, instead of stopping at the first.", bool)]
    max_length: Annotated[int | None, Flag("The maximum tokens per document. Longer text is split into windows, and a longer chat is truncated. [default: 2048]", int, "N")]
    max_rows: Annotated[int | None, Flag("Use only this many rows, counted after mixing and shuffling and before any are dropped.", int, "N")]
    eval_fraction: Annotated[float | None, Flag("The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts.", float, "X")]
    out: Annotated[Location | None, Flag("The JSON Lines file for the replies.", str, "OUT")]
    max_new_tokens: Annotated[int | None, Flag("The maximum tokens in a reply. By default all the room that the prompt leaves in --max-length.", int, "N")]
    temperature: Annotated[float | None, Flag("The sampling temperature. 0 is greedy decoding. [default: 1.0]", float, "X")]
    top_p: Annotated[float | None, Flag("Nucleus sampling: draw only from the likeliest tokens whose probabilities sum to this. [default: 1.0]", float, "X")]
    samples: Annotated[int | None, Flag("Replies per prompt. Only sample reads this. [default: 1]", int, "N")]
    batch_size: Annotated[int | None, Flag("Prompts per generation batch: by default 16 on a CPU, and up to 128 on a GPU.", int, "N")]
    seed: Annotated[int | None, Flag("Seeds the replies. [default: 0]", int, "N")]


class RoundsKeywords(RecipeKeywords, total=False):
    student: Annotated[Location | None, Flag("The model: a Hub id or a local folder.", str, "STUDENT")]
    teacher: Annotated[Location | None, Flag("The model: a Hub id or a local folder.", str, "TEACHER")]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    server: Annotated[Location | None, Flag("The URL of a vLLM or SGLang server, or for sample of any chat endpoint. Put its key in CACHEPIPE_API_KEY.", str, "SERVER")]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings. Repeatable.", str, "DATA", multiple=True)]
    text_field: Annotated[str | None, Flag("The field or path that holds plain text, if it is not text.", str, "FIELD")]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    reply_field: Annotated[str | None, Flag("The field or path that holds the reply, if it is not completion or Alpaca's output.", str, "FIELD")]
    chat_template: Annotated[Location | None, Flag("A Jinja file to use in place of the tokenizer's chat template. It runs in a sandbox.", str, "TEMPLATE")]
    learn: Annotated[Literal["assistant", "last", "each", "everything"] | None, Flag("The turns that get a loss: all assistant turns, the last, each as its own document, or everything. [default: assistant]", ("assistant", "last", "each", "everything"))]
    shuffle: Annotated[bool | None, Flag("Take the rows in a seeded random order. A Hub data set is shuffled within windows of 10,000 rows.", bool)]
    skip_bad_rows: Annotated[bool | None, Flag("Skip broken rows and count them as bad_row, instead of stopping at the first.", bool)]
    max_length: Annotated[int | None, Flag("The maximum tokens per document. Longer text is split into windows, and a longer chat is truncated. [default: 2048]", int, "N")]
    max_rows: Annotated[int | None, Flag("Use only this many rows, counted after mixing and shuffling and before any are dropped.", int, "N")]
    eval_fraction: Annotated[float | None, Flag("The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts.", float, "X")]
    out: Annotated[Location | None, Flag("The run's folder.", str, "OUT")]
    steps_per_round: Annotated[int | None, Flag("Optimiser steps per round. 1 is fully on-policy. [default: 1]", int, "N")]
    rounds: Annotated[int | None, Flag("The number of rounds. [default: 100]", int, "N")]
    prompts: Annotated[int | None, Flag("Prompts per round. [default: 32]", int, "N")]
    fixed_share: Annotated[float | None, Flag("The fraction of rows that keep the data's own reply, in place of the student's. [default: 0.0]", float, "X")]
    student_engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library in which the student samples. vllm takes the new weights after each round. [default: transformers]", ("transformers", "vllm"))]
    max_new_tokens: Annotated[int | None, Flag("The maximum tokens in a reply. By default all the room that the prompt leaves in --max-length.", int, "N")]
    loss: Annotated[Literal["forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl"] | None, Flag("The divergence to minimise. forward_kl is KL(teacher, student). [default: forward_kl]", ("forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl"))]
    temperature: Annotated[float | None, Flag("The temperature of the divergence: by default 1. Sampling uses sample.temperature.", float, "X")]
    ce_weight: Annotated[float | None, Flag("The weight of cross-entropy on the text, from 0 to 1: by default 0, or 1 for a cache without targets.", float, "X")]
    keep_layers: Annotated[int | str | Sequence[int | str] | None, Flag("Keep only these transformer blocks, counted from 0, such as 0,2,4. Repeatable.", str, "LAYERS", multiple=True)]
    quantize: Annotated[Literal["int4", "int8", "fp8", "nvfp4", "mxfp4"] | None, Flag("Use quantisation-aware training for the blocks' linear layers and experts, and export them quantised. With fp8, nvfp4 or mxfp4, their activations are quantised too.", ("int4", "int8", "fp8", "nvfp4", "mxfp4"))]
    weight_only: Annotated[bool | None, Flag("Quantise only the weights, and leave the activations in floats.", bool)]
    lora_rank: Annotated[int | None, Flag("Train LoRA adapters of this rank, in place of the full weights.", int, "N")]
    lr: Annotated[float | None, Flag("The peak learning rate. For a quantised copy of its teacher, the default is 1e-5 at 4 bits, and 2e-6 at 8.", float, "X")]
    micro_batch_tokens: Annotated[int | None, Flag("Tokens per forward pass, where a token of a shared prefix counts as 1/8. By default 1,024 to 8,192 on a CPU, and chosen from the memory on a GPU.", int, "N")]
    seed: Annotated[int | None, Flag("Seeds the data order, new weights and dropout. [default: 0]", int, "N")]
    workers: Annotated[int | None, Flag("Processes on this node: by default one per GPU, or one on a CPU.", int, "N")]
    save_every: Annotated[int | None, Flag("Steps between checkpoints. With 0, save only at the end of each epoch and when stopped. [default: 500]", int, "N")]
    eval_every: Annotated[int | None, Flag("Steps between evaluations: by default 500, and fewer in a short run. With 0, only at the start and the end.", int, "N")]
    skip_document: Annotated[Location | Sequence[Location] | None, Flag("A document to leave out of training, by its name in messages, such as chats.jsonl:12. Repeatable.", str, "DOCUMENT", multiple=True)]


class PruneKeywords(RecipeKeywords, total=False):
    manifest: Annotated[Manifest | Sequence[Manifest] | None, Flag("The cache that guides the pruning: a manifest file, a folder or a URL. Repeatable.", str, "MANIFEST", multiple=True)]
    student: Annotated[Location | None, Flag("The model to prune: a Hub id or a folder.", str, "STUDENT")]
    out: Annotated[Location | None, Flag("A new folder for the pruned model.", str, "OUT")]
    layers: Annotated[int | None, Flag("The number of transformer blocks to keep.", int, "N")]
    mlp_size: Annotated[int | None, Flag("The number of neurons to keep in each MLP.", int, "N")]
    heads: Annotated[int | None, Flag("The number of query heads to keep per block. The key-value heads are reduced to a divisor of that number.", int, "N")]
    hidden_size: Annotated[int | None, Flag("The number of residual-stream channels to keep.", int, "N")]
    experts: Annotated[int | None, Flag("The number of routed experts to keep in each block of a mixture of experts.", int, "N")]
    tokens: Annotated[int | str | None, Flag("The number of calibration tokens: by default 16,384 on a CPU and 131,072 on a GPU.", str, "N")]
    seed: Annotated[int | None, Flag("Seeds the choice of calibration tokens. [default: 0]", int, "N")]


class DraftKeywords(RecipeKeywords, total=False):
    manifest: Annotated[Manifest | Sequence[Manifest] | None, Flag("A cache to train from: a manifest file, a folder or a URL. Repeatable.", str, "MANIFEST", multiple=True)]
    out: Annotated[Location | None, Flag("The run's folder.", str, "OUT")]
    method: Annotated[Literal["eagle3", "dspark", "dflash"] | None, Flag("The kind of draft. By default that of init, or the one that the cache was made for, or else eagle3.", ("eagle3", "dspark", "dflash"))]
    depth: Annotated[int | None, Flag("The number of tokens ahead that the draft learns to predict: by default 3 for eagle3, and otherwise 7.", int, "N")]
    blocks: Annotated[int | None, Flag("The number of transformer blocks of a dspark or dflash draft: by default 5.", int, "N")]
    vocab_size: Annotated[int | None, Flag("The draft proposes only this many tokens, the teacher's most probable: by default up to 32,000.", int, "N")]
    loss: Annotated[Literal["kl", "hybrid", "tv"] | None, Flag("kl is forward KL, tv is mostly the total variation, and hybrid shifts from the first to the second as the draft improves. [default: kl]", ("kl", "hybrid", "tv"))]
    init: Annotated[Location | None, Flag("A draft to start from, as a folder or a Hub id. Its sizes and its vocabulary are kept.", str, "INIT")]
    steps: Annotated[int | None, Flag("The number of optimiser steps.", int, "N")]
    epochs: Annotated[int | None, Flag("The number of passes over the cache: by default 1, unless the length is given in steps or tokens.", int, "N")]
    max_tokens: Annotated[int | str | None, Flag("Stop after this many tokens, such as \"10B\". Prompt tokens count too.", str, "N")]
    batch_tokens: Annotated[int | None, Flag("A step takes documents until it has this many tokens: by default 16,384, more on many GPUs, and less for a short run unless --steps is given.", int, "N")]
    lr: Annotated[float | None, Flag("The peak learning rate. By default it is 0.6 divided by the teacher's hidden size.", float, "X")]
    micro_batch_tokens: Annotated[int | None, Flag("Tokens per forward pass, where a token of a shared prefix counts as 1/8. By default 1,024 to 8,192 on a CPU, and chosen from the memory on a GPU.", int, "N")]
    seed: Annotated[int | None, Flag("Seeds the data order, new weights and dropout. [default: 0]", int, "N")]
    workers: Annotated[int | None, Flag("Processes on this node: by default one per GPU, or one on a CPU.", int, "N")]
    save_every: Annotated[int | None, Flag("Steps between checkpoints. With 0, save only at the end of each epoch and when stopped. [default: 500]", int, "N")]
    eval_every: Annotated[int | None, Flag("Steps between evaluations: by default 500, and fewer in a short run. With 0, only at the start and the end.", int, "N")]
    skip_document: Annotated[Location | Sequence[Location] | None, Flag("A document to leave out of training, by its name in messages, such as chats.jsonl:12. Repeatable.", str, "DOCUMENT", multiple=True)]
    combine: Annotated[Literal["join", "mix"] | None, Flag("How to use several caches: join several teachers of the same documents, or mix different data.", ("join", "mix"))]
    weight: Annotated[float | Sequence[float] | None, Flag("One weight per cache, in order. By default equal for join, and proportional to size for mix. Repeatable.", float, "X", multiple=True)]
    follow: Annotated[bool | None, Flag("Start training while the cache is still being written. Needs a length in steps or tokens.", bool)]
    gpus: Annotated[int | None, Flag("With --dry-run, plan for this many GPUs of 80 GB. This machine does not need to have them.", int, "N")]


class AllDraftKeywords(DraftKeywords, total=False):
    dry_run: Annotated[bool | None, Flag("Report the steps, disk space and memory that the run needs, without loading any weights.", bool)]


class RetokenizeKeywords(RecipeKeywords, total=False):
    tokenizer: Annotated[Location | None, Flag("The student, or only its tokenizer: a Hub id or a folder.", str, "TOKENIZER")]
    out: Annotated[Location | None, Flag("The new cache's folder or URL.", str, "OUT")]
    data: Annotated[Source | Sequence[Source] | None, Flag("The current location of each of the cache's sources, in order, if they have moved. Only chats need them. Repeatable.", str, "DATA", multiple=True)]
    chat_template: Annotated[Location | None, Flag("A Jinja file to use in place of the student's chat template.", str, "TEMPLATE")]
    max_length: Annotated[int | None, Flag("Truncate documents to this many student tokens. By default the student's context length.", int, "N")]
    workers: Annotated[int | None, Flag("Worker processes: by default one.", int, "N")]
    publish: Annotated[Location | None, Flag("Copy the finished manifest to this .json file, or into this folder.", str, "PUBLISH")]


class ServeKeywords(RecipeKeywords, total=False):
    host: Annotated[Location | None, Flag("The address to listen on. Any address other than loopback needs CACHEPIPE_TOKEN. [default: 127.0.0.1]", str, "HOST")]
    port: Annotated[int | None, Flag("The port to listen on. 0 picks a free port. [default: 8000]", int, "N")]
    no_token: Annotated[bool | None, Flag("Let every user of this machine read the cache. Only for a loopback address.", bool)]


class ImportKeywords(RecipeKeywords, total=False):
    teacher: Annotated[Location | None, Flag("The teacher's name, to record in the cache.", str, "TEACHER")]
    tokenizer: Annotated[Location | None, Flag("The teacher's tokenizer: a Hub id or a folder.", str, "TOKENIZER")]
    out: Annotated[Location | None, Flag("The cache's folder or URL.", str, "OUT")]
    temperature: Annotated[float | None, Flag("The temperature at which the imported values were captured. [default: 1.0]", float, "X")]
    unit_rows: Annotated[int | None, Flag("Source rows per unit, which is the piece of work that is committed at once. By default from a sample.", int, "N")]
    config: Annotated[Location | None, Flag("DistillKit's compression config, if it is not compression_config.yaml in the capture's folder.", str, "CONFIG")]
    prompts: Annotated[Location | None, Flag("EasyDistill's JSON array of instructions.", str, "PROMPTS")]
    template: Annotated[Location | None, Flag("The Jinja template with which EasyDistill rendered its instructions.", str, "TEMPLATE")]
    eval_fraction: Annotated[float | None, Flag("The fraction held out: by default 0.01. For 5,000 rows or fewer it is 0.1, capped at about 50 prompts.", float, "X")]
    max_rows: Annotated[int | None, Flag("Use only this many rows, counted after mixing and shuffling and before any are dropped.", int, "N")]
    skip_bad_rows: Annotated[bool | None, Flag("Skip broken rows and count them as bad_row, instead of stopping at the first.", bool)]


class RepairKeywords(RecipeKeywords, total=False):
    min_age: Annotated[float | None, Flag("Keep uncommitted files younger than this many hours, since a running worker may be about to commit them. [default: 24]", float, "X")]
    dry_run: Annotated[bool | None, Flag("List what would be removed, and remove nothing.", bool)]
    force: Annotated[bool | None, Flag("Continue even if most of the cache would be removed.", bool)]


class BenchKeywords(RecipeKeywords, total=False):
    model: Annotated[Location | Sequence[Location] | None, Flag("A model to time, as a Hub id or a folder. Further models are compared with the first. Repeatable.", str, "MODEL", multiple=True)]
    draft: Annotated[Location | Sequence[Location] | None, Flag("An EAGLE 3, DSpark or DFlash draft. The model is timed with and without it. Needs --engine vllm. Repeatable.", str, "DRAFT", multiple=True)]
    draft_tokens: Annotated[int | None, Flag("The number of tokens that a draft proposes at a time: by default, as many as it was trained for.", int, "N")]
    manifest: Annotated[Manifest | None, Flag("Take the prompts from this cache, in place of --data: a manifest file, a folder or a URL.", str, "MANIFEST")]
    concurrency: Annotated[int | str | Sequence[int | str] | None, Flag("How many replies are generated at once: by default 1. A list such as 1,8 times each of them. Repeatable.", str, "CONCURRENCY", multiple=True)]
    max_prompts: Annotated[int | None, Flag("Time this many prompts: by default 16, or four times the highest concurrency if that is more.", int, "N")]
    max_new_tokens: Annotated[int | None, Flag("The maximum tokens in a reply. [default: 128]", int, "N")]
    temperature: Annotated[float | None, Flag("The sampling temperature. 0 is greedy decoding. [default: 0]", float, "X")]
    repeats: Annotated[int | None, Flag("How many times each model is loaded and timed. It takes at least 2 to tell a difference from noise. [default: 3]", int, "N")]
    data: Annotated[Source | Sequence[Source] | None, Flag("A file, folder, glob, URL or Hub data set. In a recipe, a source may also be a table with its own settings. Repeatable.", str, "DATA", multiple=True)]
    prompt_field: Annotated[str | Sequence[str] | None, Flag("The field or path that holds the prompt, if it is not prompt. Several fields are joined in order. Repeatable.", str, "FIELD", multiple=True)]
    engine: Annotated[Literal["transformers", "vllm"] | None, Flag("The library that runs the model on this machine. [default: transformers]", ("transformers", "vllm"))]
    system_prompt: Annotated[Location | None, Flag("A text file that holds the teacher's system_prompt.", str, "FILE")]
    examples: Annotated[Location | None, Flag("A file of chats that the teacher sees as earlier turns, and the student does not.", str, "FILE")]


class RunsKeywords(TypedDict, total=False):
    metric: Annotated[Literal["answers.accuracy", "answers.agreement", "answers.score", "forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl", "cross_entropy", "top1_agreement"] | None, Flag("Rank students by this held-out metric. By default each run has the metric that chose its best/.", ("answers.accuracy", "answers.agreement", "answers.score", "forward_kl", "reverse_kl", "jsd", "tvd", "skew_kl", "cross_entropy", "top1_agreement"))]
    html: Annotated[Location | None, Flag("Write a self-contained HTML report to this file.", str, "HTML")]
