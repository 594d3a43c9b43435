"""Machine code on disk, where Numba keeps its own. A damaged file would crash, so each ends in a checksum."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from numba.core.caching import FunctionCache


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. A file that cannot be read or written only costs another compilation."""
    with contextlib.suppress(OSError, RuntimeError):
        stored = (_folder() / f"{name}.o").read_bytes()
        if stored == _sealed(code := stored[: -hashlib.sha256().digest_size]):
            return code
    code = make()
    with contextlib.suppress(OSError, RuntimeError):
        draft = _folder() / f"{name}.{os.getpid()}"
        draft.write_bytes(_sealed(code))
        draft.replace(draft.with_suffix(".o"))
    return code


def _sealed(code: bytes) -> bytes:
    return code + hashlib.sha256(code).digest()


@functools.cache
def _folder() -> Path:
    return Path(FunctionCache(cached).cache_path)
