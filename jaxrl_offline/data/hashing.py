"""Hashes of rows, by which to sort and group them in linear memory, and of whole arrays."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def row_hashes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return a 64-bit hash of each row of arrays that lie side by side. Stored runs depend on the exact values."""
    digest = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        for cells in values.reshape(len(values), -1).T:
            digest ^= np.nan_to_num(cells.astype(np.float32), nan=np.inf).view(np.uint32)
            digest *= np.uint64(0x9E3779B97F4A7C15)
            digest ^= digest >> np.uint64(32)
    return digest


def hash_arrays(arrays: Iterable[Any]) -> str:
    """Return the SHA-256 digest of the arrays' types, shapes and contents, in hexadecimal."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()
