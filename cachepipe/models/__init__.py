"""All that is particular to transformers and its neighbours."""
