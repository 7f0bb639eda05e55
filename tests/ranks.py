"""A real group whose ranks are threads of this process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, as_completed

from rerail.agent.ports import Ports
from rerail.exchange.group import Group


@contextlib.contextmanager
def groups_of(workers, slices=None):
    held = [Ports() for _ in range(workers)]
    peers = [f"127.0.0.1:{ports.offered}" for ports in held]
    groups = [Group(rank, peers, secret="shared", slices=slices) for rank in range(workers)]
    try:
        yield groups
    finally:
        for group in groups:
            group.channel.links.close()


def on_each(groups, function):
    """The first rank to raise closes all, so that none waits for it."""
    with ThreadPoolExecutor(len(groups)) as pool:
        calls = [pool.submit(function, member) for member in groups]
        for call in as_completed(calls):
            if error := call.exception():
                for group in groups:
                    group.channel.links.close()
                raise error
        return [future.result() for future in calls]
