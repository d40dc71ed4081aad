"""`cachepipe export`: from a run's folder to a model that can be served.

export.py           the command, from choosing a model to publishing it
trained.py          reads a run, and turns its `final`, `best` or latest checkpoint into a folder in fp32
formats.py          the table of formats: start here to add one
folders.py          writes transformers' format and compressed-tensors
packed_check.py     checks packed codes against the trained student
before_training.py  refuses to train what could not be exported
gguf_file.py        writes GGUF, with gguf_vocabulary.py
card.py             the model card
"""
