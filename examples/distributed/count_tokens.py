"""Count 2**32 generated tokens, 16 GiB of them, on workers that may hold 1 GB each.

Usage: python count_tokens.py [LOG2_TOKENS]
"""

import sys
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import keyfold as kf

VOCABULARY = 50_257
STRIDE = 7919  # it shares no factor with the vocabulary, so the right counts are known
LOOPBACK_ONLY = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # its health checks, on any free port
}


def generate(block_id, length):
    """One chunk of the sequence whose token at position p is `p * STRIDE % VOCABULARY`."""
    cycle = (block_id[0] * length + np.arange(VOCABULARY)) * STRIDE % VOCABULARY
    return np.resize(cycle.astype(np.int32), length)


def main(total):
    length = min(2**24, total // 16)
    tokens = da.map_blocks(
        generate, length=length, chunks=((length,) * (total // length),), meta=np.empty(0, np.int32)
    )
    counts = kf.bincount(tokens, length=VOCABULARY)  # lazy: nothing has run yet

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GB", **LOOPBACK_ONLY) as cluster,
        Client(cluster),
    ):
        start = time.perf_counter()
        counts = counts.compute()
        seconds = time.perf_counter() - start

    right = np.full(VOCABULARY, total // VOCABULARY)
    right[np.arange(total % VOCABULARY) * STRIDE % VOCABULARY] += 1
    assert np.array_equal(counts, right)
    print(f"counted {counts.sum():,} tokens in {seconds:.1f} s, and every count is right")


if __name__ == "__main__":
    main(2 ** int(sys.argv[1] if len(sys.argv) > 1 else 32))
