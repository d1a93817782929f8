"""The jobs of a queue, or of a folder's runs, in SQLite. docs/reference/queue.md has the format.

One process has a store at a time, and one thread at a time uses it.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import operator
import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs

from ._input import BadInput, Failure
from ._job import Outcome, QueuedJob

NAME = "store.sqlite"
VERSION = 2  # Version 1 was the journal.
_TABLES = f"""
    BEGIN;
    CREATE TABLE jobs (number INTEGER PRIMARY KEY, name TEXT, outcome TEXT, priority INTEGER,
        ended REAL, data TEXT);
    CREATE INDEX by_outcome ON jobs (outcome, priority DESC);
    CREATE INDEX by_name ON jobs (name) WHERE name IS NOT NULL;
    CREATE INDEX by_end ON jobs (ended) WHERE ended IS NOT NULL;
    CREATE TABLE dependencies (job INTEGER, earlier INTEGER, must_succeed INTEGER,
        PRIMARY KEY (job, earlier)) WITHOUT ROWID;
    CREATE INDEX by_earlier ON dependencies (earlier);
    CREATE TABLE surroundings (key INTEGER PRIMARY KEY, digest BLOB UNIQUE, data TEXT);
    CREATE TABLE settings (name TEXT PRIMARY KEY, data TEXT) WITHOUT ROWID;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_UNFINISHED = "('waiting', 'running', 'suspended')"
_DEFAULTS = {field.name: field.default for field in attrs.fields(QueuedJob)}
_values_of = operator.attrgetter(*_DEFAULTS)


class Store:
    """Write only inside a `transaction`.

    Attributes:
        identity: Tells it from another store that is made at its path while it is open.
        lock_error: Why it is not locked after all, on a file system that has no locks.
    """

    def __init__(self, folder: Path, mode: int = 0o600) -> None:
        """`mode` is the most that the store, and the logs, allow."""
        self.path, self.mode = folder / NAME, mode
        self.lock_error: str | None = None
        self._syncs = True
        try:
            self._prepare_file()
            locking = "?vfs=unix-none" if self.lock_error else ""
            self._database = sqlite3.connect(
                self.path.absolute().as_uri() + locking,
                timeout=0,
                uri=True,
                isolation_level=None,
                check_same_thread=False,
            )
            try:
                self._prepare_tables()
            except BaseException:
                self._database.close()
                raise
        except (OSError, sqlite3.Error) as error:
            is_busy = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY
            if is_busy or isinstance(error, BlockingIOError):
                raise BadInput(f"another run is using {folder}. Wait for it to end.") from None
            reason = getattr(error, "strerror", error)
            raise BadInput(f"cannot use {self.path}: {reason}.") from error

    @contextlib.contextmanager
    def transaction(self, *, sync: bool) -> Iterator[None]:
        """All or nothing. It survives the process; with `sync`, a power cut too. Raises Failure."""
        run = self._database.execute
        try:
            if sync != self._syncs:
                run(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._syncs = sync
            with self._database:
                run("BEGIN")
                yield
        except sqlite3.OperationalError as error:
            raise Failure(f"cannot write {self.path}: {error}.") from None

    def is_removed(self) -> bool:
        try:
            return os.stat(self.path).st_ino != self.identity
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def close(self) -> None:
        self._database.close()

    # Writing.

    def save(self, jobs: Iterable[QueuedJob]) -> None:
        rows = ((j.number, j.name, j.outcome, j.priority, j.ended, _dump(j)) for j in jobs)
        self._database.executemany("REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", rows)

    def add_dependencies(self, rows: Iterable[tuple[int, int, bool]]) -> None:
        self._database.executemany("REPLACE INTO dependencies VALUES (?, ?, ?)", rows)

    def clear(self) -> None:
        """Remove every job and dependency."""
        self._database.execute("DELETE FROM jobs")
        self._database.execute("DELETE FROM dependencies")

    def add_surroundings(self, value: dict[str, Any]) -> int:
        """Its key. Equal ones are stored once."""
        digest = hashlib.sha256((data := json.dumps(value)).encode()).digest()
        query = "INSERT OR IGNORE INTO surroundings VALUES (NULL, ?, ?)"
        self._database.execute(query, (digest, data))
        return int(self._one("SELECT key FROM surroundings WHERE digest = ?", digest))

    def erase_spent_surroundings(self) -> None:
        """Those of jobs that have succeeded, and so never run again. They may hold secrets."""
        self._database.execute(
            "DELETE FROM surroundings WHERE key NOT IN "
            "(SELECT json_extract(data, '$.surroundings') FROM jobs WHERE outcome != 'succeeded')"
        )

    def set(self, name: str, value: object) -> None:
        self._database.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    # Reading.

    def setting(self, name: str, default: Any = None) -> Any:
        data = self._one("SELECT data FROM settings WHERE name = ?", name)
        return default if data is None else json.loads(data)

    def surroundings(self, key: int) -> Any:
        return json.loads(self._one("SELECT data FROM surroundings WHERE key = ?", key))

    def last_number(self) -> int:
        return self._one("SELECT max(number) FROM jobs") or 0

    def counts(self) -> dict[Outcome, int]:
        return dict(self._database.execute("SELECT outcome, count(*) FROM jobs GROUP BY outcome"))

    def numbered(self, number: int) -> QueuedJob | None:
        return next(self._jobs("number = ?", number), None)

    def named(self, name: str) -> QueuedJob | None:
        """The latest with that name."""
        return next(self._jobs("name = ? ORDER BY number DESC LIMIT 1", name), None)

    def unfinished_named(self, name: str) -> Iterator[QueuedJob]:
        return self._jobs(f"name = ? AND +outcome IN {_UNFINISHED}", name)  # By the names' index.

    def following(self, number: int = 0, most: int = -1) -> Iterator[QueuedJob]:
        return self._jobs("number > ? ORDER BY number LIMIT ?", number, most)

    def with_outcome(self, outcome: Outcome, most: int = -1) -> Iterator[QueuedJob]:
        """In the order in which they would start."""
        return self._jobs("outcome = ? ORDER BY priority DESC, number LIMIT ?", outcome, most)

    def last_ended(self, most: int) -> Iterator[QueuedJob]:
        return self._jobs("ended IS NOT NULL ORDER BY ended DESC LIMIT ?", most)

    def unsuccessful_since(self, time: float) -> Iterator[QueuedJob]:
        return self._jobs("ended > ? AND outcome != 'succeeded' ORDER BY ended", time)

    def dependents(self, number: int) -> Iterator[QueuedJob]:
        return self._jobs("number IN (SELECT job FROM dependencies WHERE earlier = ?)", number)

    def blocker(self, number: int) -> int | None:
        """A job that this one must still wait for."""
        earlier: int | None = self._one(
            "SELECT earlier FROM dependencies JOIN jobs ON number = earlier WHERE job = ? AND "
            f"(outcome IN {_UNFINISHED} OR must_succeed AND outcome != 'succeeded') "
            "ORDER BY earlier DESC LIMIT 1",
            number,
        )
        return earlier

    def lost_cause(self, number: int) -> QueuedJob | None:
        """A job that has ended without the success that this one needs, however indirectly."""
        return next(
            self._jobs(
                """number IN (
                    WITH RECURSIVE needed (job, must_succeed) AS (
                        SELECT ?, 0 UNION SELECT earlier, one.must_succeed FROM needed
                        CROSS JOIN jobs ON number = needed.job AND outcome = 'waiting'
                        CROSS JOIN dependencies AS one ON one.job = needed.job
                    ) SELECT job FROM needed WHERE must_succeed
                ) AND +outcome != 'succeeded' AND +ended IS NOT NULL LIMIT 1""",
                number,
            ),
            None,
        )

    def _jobs(self, condition: str, *values: object) -> Iterator[QueuedJob]:
        rows = self._database.execute(f"SELECT data FROM jobs WHERE {condition}", values).fetchall()
        return (QueuedJob(**json.loads(data)) for (data,) in rows)

    def _one(self, query: str, *values: object) -> Any:
        return next((row[0] for row in self._database.execute(query, values).fetchall()), None)

    # Opening.

    def _prepare_file(self) -> None:
        fd = os.open(self.path, os.O_RDWR | os.O_CREAT, self.mode)
        try:
            if not stat.S_ISREG((status := os.fstat(fd)).st_mode):
                raise BadInput(f"{self.path} is not a file.")
            self.identity = status.st_ino
            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError as error:  # As on Lustre mounted without flock, or NFS with no lockd.
                self.lock_error = error.strerror
            for path in self.path, f"{self.path}-wal":
                restrict(path, self.mode)
        finally:
            os.close(fd)

    def _prepare_tables(self) -> None:
        # With an exclusive lock SQLite needs no shared memory, and so works on NFS.
        self._database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL")
        if (version := self._one("PRAGMA user_version")) not in (0, VERSION):
            raise BadInput(
                f"{self.path} has format version {version}, and this gpuactors reads version "
                f"{VERSION}. Upgrade it."
            )
        self._one("PRAGMA journal_mode = WAL")
        self._one("PRAGMA secure_delete = ON")
        if not version:
            self._database.executescript(_TABLES)


def restrict(path: Path | str, mode: int) -> None:
    """An earlier run may have made the file, from a more public job file."""
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        os.chmod(path, os.stat(path).st_mode & mode)


def _dump(job: QueuedJob) -> str:
    fields = zip(_DEFAULTS.items(), _values_of(job), strict=True)
    return json.dumps({name: value for (name, default), value in fields if value != default})
