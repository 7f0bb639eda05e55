"""`all_reduce.py rerail|gloo RANK PEER...`: the median time of summing 100 MB, and its CPU time.

rerail sums 25 tensors, as a step does. Gloo gets them as one, and sums it in place.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

name, rank, peers = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
if name == "gloo":
    import torch
    import torch.distributed

    torch.set_num_threads(1)
    store = f"file://{os.environ['OUT']}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=len(peers))
    tensor, barrier = torch.zeros(25_000_000), torch.distributed.barrier

    def exchange():
        torch.distributed.all_reduce(tensor)
else:
    import tensorflow as tf

    from rerail.exchange.group import Group
    from rerail.exchange.rounds import Rounds
    from rerail.split import Combine, Request

    group = Group(rank, peers, secret="benchmark")
    gradients = [Request(Combine.SUM, {rank: tf.fill((1000, 1000), float(number))}) for number in range(25)]
    step, barrier = Rounds(group), group.barrier

    def exchange():
        step(gradients)


times = []
for _ in range(20):
    barrier()
    started = time.monotonic(), time.process_time()
    exchange()
    times.append((time.monotonic() - started[0], time.process_time() - started[1]))
barrier()
if rank == 0:
    Path(os.environ["OUT"], "result").write_text(
        json.dumps([1000 * statistics.median(column) for column in zip(*times, strict=True)])
    )
