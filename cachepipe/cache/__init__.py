"""The cache of teacher outputs: its format, and how it is written, read, checked and repaired.

A cache is divided into units. A unit is a fixed range of source rows. Its documents are stored in shards, and become
part of the cache all at once, when the unit's commit record is created. docs/format.md specifies the files.

    format/          the JSON records, and the encodings of tokens, targets and states
    store/           a cache's files in a folder or at a URL; mirror.py keeps local copies of remote files
    writing/         plans a cache, and encodes and commits its units
    locate.py        finds a cache by name, and returns its `Ledger` (ledger.py), which reads the records
    images.py        stores and checks the images that documents have
    reader.py        decodes documents from shards (shard.py); lookup.py finds them by their tokens
    assets.py        the tokenizer and the teacher's weights, which are stored once per cache
    verify.py        finds damage, which repair.py removes; audit.py detects shifted targets
    sharing.py       keeps local paths out of the records
    row_warnings.py  warns about rows that were dropped or truncated

`records`, `store`, `ledger` and `verify` do not import torch, so that `cachepipe inspect --quick` starts quickly.
"""
