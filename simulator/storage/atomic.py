"""Replaces a file all at once, so that a failed write leaves the old one whole."""

import os
import shutil
import uuid
from os import PathLike
from pathlib import Path


def replace_file(path: str | PathLike[str], data: bytes) -> None:
    """Writes a temporary file beside `path` and renames it. Keeps the old file's permissions, and follows a link."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists():
            target.open("ab").close()  # a rename would succeed even over a read-only file
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
