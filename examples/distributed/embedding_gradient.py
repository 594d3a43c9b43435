"""An embedding table's gradient, with the same bits whether 1, 2 or 3 processes share the batch."""

import hashlib
import os
import socket
import tempfile
from pathlib import Path

import torch
from torch import distributed, multiprocessing

import keyfold as kf

TOKENS, VOCABULARY, WIDTH = 6000, 500, 32


def gradient_digest(rank, count):
    generator = torch.Generator().manual_seed(0)
    tokens = (torch.rand(TOKENS, generator=generator) ** 3 * VOCABULARY).long()
    upstream = torch.randn(TOKENS, WIDTH, generator=generator)  # the gradient of each token's row

    gradient = kf.Accumulator(VOCABULARY, exact=True)
    gradient.add(upstream[rank::count], tokens[rank::count])
    gradient.all_reduce()
    return hashlib.sha256(gradient.result().numpy().tobytes()).hexdigest()[:16]


def in_processes(work, count):
    """What `work(rank, count)` gives in each of a group of processes on this machine."""
    with tempfile.TemporaryDirectory() as folder:
        results = multiprocessing.get_context("spawn").SimpleQueue()
        multiprocessing.spawn(_join, (count, Path(folder, "store").as_uri(), work, results), count)
        return [results.get() for _ in range(count)]


def _join(rank, count, store, work, results):
    os.environ["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    distributed.init_process_group("gloo", store, rank=rank, world_size=count)
    try:
        results.put(work(rank, count))
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    digests = {count: in_processes(gradient_digest, count) for count in (1, 2, 3)}
    for count, found in digests.items():
        print(f"{count} of them: {' '.join(found)}")
    assert len({digest for found in digests.values() for digest in found}) == 1
