"""Stage two for speculative decoding: train a draft from a cache of hidden states.

train.py          `cachepipe draft`: makes the training job, and reports how to serve its draft
spec.py           checks the caches, and works out and builds the draft that suits them
methods.py        the table of methods. Each has a folder with its `Architecture` and its `DraftModel`:
eagle3/             one block that is unrolled, a token at a time
dflash/             several blocks that guess all tokens in one pass
dspark/             DFlash with a Markov head and a confidence head
architecture.py   the sizes and the `config.json` that all methods share
model.py          what a method's model must provide; layers.py has the parts that the models share
pairing.py        chooses the rows that draft, and pairs their outputs with the cached targets
objective.py      the loss and the metrics; costs.py estimates its time and memory
verification.py   counts the tokens that an engine would accept
payoff.py         estimates the speed-up of serving with a draft
vocabulary.py     chooses the tokens that the draft can propose
files.py          writes a draft's folder, and reads one to start from
"""
