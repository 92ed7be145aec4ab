"""The files of the disk cache. One that is missing, damaged or unreadable counts as absent."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

Entry = tuple[Any, bytes]  # a description that JSON can hold, and machine code


def folder() -> Path:
    if chosen := os.environ.get("FA_NUMBA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    user_cache = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(user_cache or os.path.expanduser("~/.cache"), "fa-numba")


def path_of(identity: str, suffix: str) -> Path:
    return folder() / (hashlib.sha256(identity.encode()).hexdigest()[:40] + suffix)


def read(path: Path) -> Entry | None:
    try:
        header, _, code = zlib.decompress(path.read_bytes()).partition(b"\0")  # zlib verifies a checksum
        key, fields = json.loads(header)
        return (fields, code) if key == path.stem else None
    except (OSError, zlib.error, ValueError, TypeError):
        return None


def write(path: Path, entry: Entry) -> None:
    """Writes a file of the cache, or does nothing if the folder cannot be written."""
    fields, code = entry
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(zlib.compress(json.dumps([path.stem, fields]).encode() + b"\0" + code))
        draft.replace(path)  # atomic, so that no reader sees half a file
    except OSError:
        with suppress(OSError):
            draft.unlink()
