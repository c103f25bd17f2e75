"""The model of the cache: `History`, and `KVCache` with its operations."""
