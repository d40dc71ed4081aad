"""The store and its format. `records`, `store`, `ledger` and `verify` load without torch."""
