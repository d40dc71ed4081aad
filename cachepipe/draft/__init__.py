"""Stage two for speculative decoding: train an EAGLE 3.1 draft from a cache of hidden states.

run.py            `cachepipe draft`: checks the caches, and hands the training loop its job
objective.py      lines up the unrolled steps with the cached targets, and gives the loss and the metrics
model.py          the draft itself; attention.py has the attention of its later steps
architecture.py   its sizes, and the `config.json` that engines read
vocabulary.py     chooses the tokens that it can propose
files.py          writes its folder, and reads one to start from
"""
