"""Batches from the cache: in a repeatable order, from memory-mapped shards on the node."""
