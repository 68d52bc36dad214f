"""Vectors that have been computed before, in an SQLite file that processes can share."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...files import NO_GROUP, make_private

FILE_NAME = "vectors-1.sqlite"  # the number is the version of its layout
LOCK_WAIT_SECONDS = 60


class Cache:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def get(self, key: bytes, width: int) -> np.ndarray | None:
        """The stored vector, unless its size or its length shows that it is damaged."""
        row = self.connection.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()
        if row is None or len(row[0]) != 4 * width:
            return None
        vector = np.frombuffer(row[0], "<f4")
        return vector if abs(np.linalg.norm(vector) - 1) < 1e-3 else None

    def put(self, keys: Sequence[bytes], vectors: np.ndarray) -> None:
        """Each batch is committed, so an interrupted run keeps its work."""
        with self.connection:
            rows = zip(keys, map(bytes, vectors.astype("<f4")), strict=True)
            self.connection.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", rows)


@contextmanager
def opened(folder: Path | None) -> Iterator[Cache | None]:
    if folder is None:
        yield None
        return
    try:
        # A vector can reveal its text, and the folder may have been there, open to all.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (folder / FILE_NAME).exists():
            (folder / FILE_NAME).touch(0o600)
        make_private(folder / FILE_NAME, frozenset({("", NO_GROUP)}))
    except OSError as error:
        raise InputError(
            f"Cannot make the cache {folder}: {error.strerror}. Check --cache."
        ) from None
    try:
        with closing(sqlite3.connect(folder / FILE_NAME, LOCK_WAIT_SECONDS)) as connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)"
            )
            yield Cache(connection)
    except sqlite3.Error as error:
        raise InputError(
            f"Cannot use the cache {folder / FILE_NAME}: {error}. Delete it, or drop --cache."
        ) from None
