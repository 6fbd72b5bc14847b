"""Philox4x32-10 in NumPy. `philox.cuh` computes the same bits.

The key is the seed. The counter is a 64-bit block index, then a 64-bit call number, so the bits
depend on neither device, strides nor launch shape.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minifw.core.dtypes import Array

MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
ROUNDS = 10
CHUNK = 1 << 14  # blocks at a time, so that the rounds stay in the cache


def philox(counters: Array, key: Array) -> Array:
    """Four uint32 words for each row of `counters` (n, 4), under `key` (2,)."""
    even, odd, keys = counters.T[0::2], counters.T[1::2], key.reshape(2, 1)
    for _ in range(ROUNDS):
        products = np.multiply(even, MULTIPLIERS, order="C")[::-1]
        even, odd = (products >> 32).astype(np.uint32) ^ odd ^ keys, products.astype(np.uint32)
        keys = keys + KEY_STEPS
    return np.stack([even[0], odd[0], even[1], odd[1]], axis=1)


def blocks(key: Array, call: int, indices: Array) -> Array:
    """Four words for each of one call's block `indices`. `key` is (seed, base)."""
    words = key.view(np.uint64)
    counters = np.empty((len(indices), 2), np.uint64)
    counters[:, 0] = indices
    counters[:, 1] = int(words[1]) + call
    stream = counters.view(np.uint32)
    for start in range(0, len(stream), CHUNK):
        chunk = stream[start : start + CHUNK]
        chunk[...] = philox(chunk, words[:1].view(np.uint32))
    return stream


def draws(key: Array, call: int, count: int, bits: int) -> Array:
    """The first `count` unsigned numbers of `bits` bits each of one call."""
    stream = blocks(key, call, np.arange(-(-count * bits // 128)))
    return stream.reshape(-1).view(f"u{bits // 8}")[:count]


def open_fractions(numbers: Array, element: np.dtype[Any]) -> Array:
    """Unsigned numbers as floats in (0, 1), with every bit used near 0."""
    step = 2.0 ** (-8 * numbers.itemsize)
    fractions: Array = numbers.astype(element) * step + step / 2
    return fractions.clip(max=1 - np.finfo(element).epsneg)
