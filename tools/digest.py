"""Digests every kernel and every plan, to show with no GPU that a change leaves them alone.

    python -m tools.digest before.json                         # on one commit
    python -m tools.digest after.json --against before.json    # on the other

It makes the public calls of `digest_calls` on a device that records launches and runs nothing.
"""

from __future__ import annotations

import hashlib
import json
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import ml_dtypes  # noqa: F401  NumPy learns the name "bfloat16" from it
import numpy as np
import typer

from fa_numba.runtime.device import DEVICE_OF, Binary, Card, Description
from fa_numba.runtime.tensor import Tensor, TensorMap
from tools.digest_calls import CALLS
from tools.simple_device import SimpleDevice

Digests = dict[str, list[dict[str, Any]]]  # for each call, an entry for each launch


class Array(NamedTuple):
    """A compact array that has an address but no memory."""

    device: Recorder
    shape: tuple[int, ...]
    dtype: np.dtype
    address: int


DEVICE_OF[Array] = lambda array: array.device


class Recorder(SimpleDevice):
    """A `Device` whose addresses depend only on the sizes and the order of its allocations."""

    def __init__(self, card: Card):
        super().__init__()
        self.card, self.launches, self._end = card, list[dict[str, Any]](), 2**32

    def array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return self.empty(shape, np.dtype(dtype))[0]

    def describe(self, array: Array) -> tuple[int, Description]:
        return array.address, (array.shape, Tensor.compact("", array.dtype, array.shape).strides, array.dtype, 0)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] = ()) -> tuple[Array, int]:
        array = Array(self, tuple(shape), dtype, self._end)
        self._end += Tensor.compact("", dtype, shape).nbytes // 256 * 256 + 256
        return array, array.address

    def allocate(self, nbytes: int) -> tuple[Array, int]:
        return self.empty((nbytes,), np.dtype(np.uint8))

    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        tensor = tensor_map.tensor
        fields = address, tensor.dtype, tensor.shape, tensor.strides, tensor_map.box
        return hashlib.shake_128(repr(fields).encode()).digest(128)

    def prepare(self, binary: Binary, blocks: int, parameters: Sequence[bytes]) -> Callable[[], None]:
        code = machine_code(binary.cubin)
        launch = {
            "kernel": binary.name,
            "ptx": _digest(re.sub(r"//.*|.*NumbaEnv.*|\s", "", binary.ptx).encode()),  # Numba's unused symbols vary
            "machine code": _digest(code),
            "instructions": len(code) // 16,
            "grid": [blocks, binary.threads, binary.shared_bytes, binary.uses_pdl],
            "parameters": _digest(b"".join(parameters)),
        }
        return lambda: self.launches.append(launch)


def machine_code(cubin: bytes) -> bytes:
    """The executable sections of an ELF file."""
    (table,), (entry_bytes, count) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HH", cubin, 58)
    sections = (struct.unpack_from("<QQQQ", cubin, table + entry_bytes * number + 8) for number in range(count))
    return b"".join(cubin[start : start + size] for flags, _, start, size in sections if flags & 4)


def record(name: str) -> list[dict[str, Any]]:
    """The launches of one of `CALLS`."""
    card, call = CALLS[name]
    call((device := Recorder(card)).array)
    return device.launches


def differences(before: Digests, after: Digests) -> Iterator[str]:
    for name, launches in after.items():
        kernels = [[launch["kernel"] for launch in each] for each in (before.get(name, []), launches)]
        if kernels[0] != kernels[1]:
            yield f"{name}: launched {' '.join(kernels[0])}, and now {' '.join(kernels[1])}"
            continue
        lines = []
        for old, new in zip(before[name], launches, strict=True):
            sizes = f"instructions ({old['instructions']} to {new['instructions']})"
            if changed := [sizes if field == "instructions" else field for field in new if old[field] != new[field]]:
                lines.append(f"{name}, {new['kernel']}: {', '.join(changed)}")
        yield from dict.fromkeys(lines)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def main(
    output: Annotated[Path, typer.Argument(help="Where to write the digests.")],
    against: Annotated[Path | None, typer.Option(help="Earlier digests. Any difference is listed, and fails.")] = None,
    only: Annotated[str, typer.Option(help="A regular expression that picks calls by name.")] = "",
) -> None:
    names = [name for name in CALLS if re.search(only, name)]
    if not names:
        raise typer.BadParameter(f"no call matches {only!r}; they are {', '.join(CALLS)}")
    with ProcessPoolExecutor() as pool:
        digests = dict(zip(names, pool.map(record, names), strict=True))
    output.write_text(json.dumps(digests, indent=1))
    launches = [launch for each in digests.values() for launch in each]
    print(f"{len(launches)} launches of {len({launch['ptx'] for launch in launches})} kernels")
    if against:
        found = [*differences(json.loads(against.read_text()), digests)]
        print("\n".join(found) or "identical")
        raise typer.Exit(bool(found))


if __name__ == "__main__":
    typer.run(main)
