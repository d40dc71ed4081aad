"""Load, inspect, change and run transformers models. Code that knows one architecture's quirks belongs here.

Loading:
    loading.py         `ModelSource`: a model's config, tokenizer, fingerprint and weights. Start here.
    added_tokens.py    adapters that store their own embeddings or lm_head
    lazy.py            weights that take no memory until they are read
    weight_files.py    reads and writes a model's safetensors files, one weight at a time
    processor.py       `Processor`: a model's own tokens and pixels for an image
    head.py            reads only the output layer, for hidden states from an inference engine
    placement.py       divides a teacher among GPUs, host memory and disk
    devices.py         the choice of devices and precision, and out-of-memory errors
    hub_kernels.py     blocks kernel downloads that the user has not allowed
    failures.py        turns the errors of transformers into messages with advice

Inspecting:
    introspection.py   finds the blocks, the lm_head and the position limit of any architecture
    vocabulary.py      compares and saves vocabularies
    costs.py           estimates FLOPs and activation memory
    comparing.py       compares two models' logits

Running:
    backbone.py        `Backbone`: documents in, hidden states out
    image_backbone.py  the same for documents with images
    packing.py         lays documents out as one sequence, with each shared prefix once
    attention.py       keeps packed documents apart
    prefix_cache.py    keeps frequent prefixes from batch to batch
    fused_blocks.py    swaps in fused norms, RoPE and MLPs
    generation.py      samples replies
    sampler.py         draws each text's next token from its own seed and grammar
    slots.py           gives the batch slot of a finished text to a waiting prompt
    decoding.py        holds the keys and values of the texts in those slots

Changing and saving:
    transforms/        layer surgery, width pruning, expert pruning and LoRA
    quantization/      rounds weights and activations, and saves and loads their codes
    saving.py          completes a saved folder for serving, and verifies it
    cards.py           reads a model's lineage, and writes its model card
"""
