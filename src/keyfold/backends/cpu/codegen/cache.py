"""Numba's disk cache, with a checksum at the end of each file. Damaged machine code would crash."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile


class CheckedCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):  # the disk may be full
            super().save_overload(signature, result)


class _CheckedFiles(IndexDataCacheFile):
    """A damaged file counts as absent, so its kernel is compiled and saved again."""

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        yield (content := io.BytesIO())
        with super()._open_for_write(path) as file:
            file.write(_sealed(content.getvalue()))


def _sealed(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()  # `pickle` stops before it


def _is_intact(path: str) -> bool:
    try:
        stored = Path(path).read_bytes()
    except OSError:
        return False
    return stored == _sealed(stored[: -hashlib.sha256().digest_size])
