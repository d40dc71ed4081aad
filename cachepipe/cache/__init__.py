"""The cache of teacher outputs: its format, and how it is written, read, checked and repaired.

A cache is divided into units. A unit is a fixed range of source rows, whose documents are stored in shards and become
part of the cache all at once, when the unit's commit record is created. docs/format.md specifies the files.

  writing:  plan.py -> writer.py -> builder.py -> codec.py, states.py and table.py
  reading:  locate.py -> ledger.py -> reader.py -> shard.py -> codec.py, states.py and table.py
  copying:  reader.py -> copying.py -> writer.py

`records`, `store`, `ledger` and `verify` import no torch, so that `cachepipe inspect --quick` starts quickly.
"""
