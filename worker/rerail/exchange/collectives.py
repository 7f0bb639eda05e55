"""Sums and gathers of arrays, whose bits follow from the slices' values alone."""

import enum
import itertools
import math
from collections.abc import Sequence

import numpy as np

from rerail.exchange.buffers import Buffers
from rerail.exchange.links import Links, OutOfStepError
from rerail.split.slices import in_pairs

_LEAST_PART, _MOST_PART = 1 << 16, 1 << 22
"""The bytes that one worker sums at a time: enough to be worth a message, and few enough to stay in the cache."""
_FEW_WORKERS = 4
_NOTHING = np.zeros(0, "uint8")

Blocks = Sequence[Sequence[range]]
"""For each seat, the runs of slices for which it has one term each."""


class _Purpose(enum.IntEnum):
    DEAL, TERMS, SUMS, ALL_TERMS, GATHER = range(5)


def total(links: Links, own: np.ndarray, buffers: Buffers) -> np.ndarray:
    """The sum of one array from each worker."""
    blocks = [[range(seat, seat + 1)] for seat in range(links.workers)]
    return total_of_blocks(links, [np.ravel(own)], blocks, buffers).reshape(own.shape)


def total_of_blocks(links: Links, own: Sequence[np.ndarray], blocks: Blocks, buffers: Buffers) -> np.ndarray:
    """`own` has a flat term for each of this worker's blocks. Each worker sums a part and sends it to all."""
    if links.workers == 1:
        return own[0]
    result, size = buffers.like(own[0]), own[0].size
    if links.workers <= _FEW_WORKERS and result.nbytes * links.workers <= _LEAST_PART:  # one message each, not two
        sent = _all_to_all(links, _Purpose.ALL_TERMS, [np.concatenate(own)] * links.workers)
        if odd := [seat for seat, terms in enumerate(sent) if terms.size != len(blocks[seat]) * result.nbytes]:
            raise OutOfStepError.between(*sorted((odd[0], links.seat)))
        terms = (np.split(each.view(result.dtype), len(held)) for each, held in zip(sent, blocks, strict=True))
        _add(dict(zip(itertools.chain(*blocks), itertools.chain(*terms), strict=True)), result)
        return result
    stride = links.workers * _MOST_PART // result.itemsize
    for start in range(0, max(size, 1), stride):
        _sum_into(links, [term[start : start + stride] for term in own], blocks, result[start : start + stride])
    return result


def _sum_into(links: Links, own: Sequence[np.ndarray], blocks: Blocks, result: np.ndarray) -> None:
    owners = min(links.workers, max(1, math.ceil(result.nbytes / _LEAST_PART)))
    edges = [result.size * number // owners for number in range(owners + 1)]
    parts = dict(enumerate(itertools.starmap(slice, itertools.pairwise(edges))))
    mine, others = parts.pop(links.seat, None), _others(links)
    known = {} if mine is None else {block: term[mine] for block, term in zip(blocks[links.seat], own, strict=True)}
    for turn in range(max(map(len, blocks))):
        sends = {seat: _bytes(term[part]) for term in own[turn : turn + 1] for seat, part in parts.items()}
        senders = [] if mine is None else [seat for seat in others if turn < len(blocks[seat])]
        receives = {seat: np.empty_like(result[mine]) for seat in senders}
        known |= {blocks[seat][turn]: term for seat, term in receives.items()}
        if not turn:  # A worker that waits for the first one's notes learns from this that no more will come.
            sends |= dict.fromkeys(range(owners, links.workers) if links.seat == 0 else (), _NOTHING)
            receives |= {0: _NOTHING} if mine is None else {}
        links.swap(_Purpose.TERMS, sends, {seat: _bytes(term) for seat, term in receives.items()})
    if mine is not None:
        _add(known, result[mine])
    sums = {} if mine is None else dict.fromkeys(others, _bytes(result[mine]))
    links.swap(_Purpose.SUMS, sums, {seat: _bytes(result[part]) for seat, part in parts.items()})


def _add(terms: dict[range, np.ndarray], result: np.ndarray) -> None:
    stop = max(block.stop for block in terms)
    left = len(terms) - 1

    def add(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        nonlocal left
        left -= 1
        return np.add(first, second, out=None if left else result)  # type: ignore[no-any-return]

    with np.errstate(all="ignore"):
        in_pairs(add, terms, range(stop))


def deal(links: Links, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Sends each worker its part, and returns the bytes that each has sent to this one."""
    return _all_to_all(links, _Purpose.DEAL, parts)


def gather(links: Links, own: np.ndarray) -> list[np.ndarray]:
    """Each worker's bytes. They may differ in number."""
    return _all_to_all(links, _Purpose.GATHER, [own] * links.workers)


def barrier(links: Links) -> None:
    """Returns once every worker has called it."""
    gather(links, np.zeros(0, "uint8"))


def _all_to_all(links: Links, purpose: _Purpose, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    others = _others(links)
    received = links.swap(purpose, {seat: _bytes(parts[seat]) for seat in others}, dict.fromkeys(others))
    received[links.seat] = _bytes(parts[links.seat])
    return [received[seat] for seat in range(links.workers)]


def _others(links: Links) -> list[int]:
    return [seat for seat in range(links.workers) if seat != links.seat]


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ravel(array).view("uint8")
