"""The bookkeeping of a worker's caches: allocation, reference counts, the prefix cache and eviction.

The scheduler talks only to `manager.KVCacheManager`, which has a group manager for each cache group.
"""
