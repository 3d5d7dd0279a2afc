"""The block pool's books, against a plain count of who holds what."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from p2pkv.scheduling.kv_cache.block_pool import BlockPool

NUM_BLOCKS = 8
VERBS = st.sampled_from(["allocate", "fork", "cache", "release", "pin", "unpin"])


@given(st.lists(st.tuples(VERBS, st.integers(0, 5), st.integers(0, 4)), max_size=60))
def test_a_block_in_use_is_never_handed_out_and_a_hit_has_the_right_contents(steps):
    pool = BlockPool(NUM_BLOCKS)
    tables = []
    pinned_tables = []
    contents = {}
    in_use = set()
    for verb, pick, count in steps:
        block_hash = bytes([pick])
        if verb == "allocate":
            cached = pool.lookup([block_hash])
            assert all(contents[block] == block_hash for block in cached)
            fits = pool.count_free(cached) + count <= pool.num_free
            assert fits == (len(in_use.union(cached)) + count <= NUM_BLOCKS)
            if fits and (cached or count):
                pool.acquire(cached)
                fresh = pool.allocate(count)
                assert len({*cached, *fresh}) == len(cached) + count
                assert in_use.isdisjoint(fresh)
                contents |= dict.fromkeys(fresh)
                tables.append(cached + fresh)
        elif tables and verb == "fork":
            tables.append(tables[pick % len(tables)])
            pool.acquire(tables[-1])
        elif tables and verb == "cache" and contents[block := tables[count % len(tables)][-1]] is None:
            contents[block] = block_hash
            pool.cache_block(block, block_hash)
        elif tables and verb == "release":
            pool.release(tables.pop(pick % len(tables)))
        elif tables and verb == "pin":
            pinned_tables.append(tables[pick % len(tables)])
            pool.pin(pinned_tables[-1])
        elif pinned_tables and verb == "unpin":
            pool.unpin(pinned_tables.pop(pick % len(pinned_tables)))

        num_sequences = Counter(block for table in tables for block in table)
        in_use = set(num_sequences).union(*pinned_tables)
        assert pool.num_free == NUM_BLOCKS - len(in_use)
        assert all(pool.is_shared(block) == (num_sequences[block] > 1) for block in range(NUM_BLOCKS))
