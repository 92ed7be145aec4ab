"""A base for devices that imitate a GPU, and so need no speed."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from fa_numba.runtime.device import Binary, Encoder, Launcher
from fa_numba.runtime.tensor import Tensor, TensorMap


class SimpleDevice(ABC):
    """Gives a `Device` its encoders and launchers from two plain methods. It has one stream."""

    strides_in_bytes = True

    @abstractmethod
    def encode(self, tensor_map: TensorMap, address: int) -> bytes:
        """The TMA descriptor of a tensor whose first element is at `address`."""

    @abstractmethod
    def prepare(self, binary: Binary, blocks: int, parameters: Sequence[bytes]) -> Callable[[], None]:
        """A function that launches the kernel."""

    def current_stream(self) -> int:
        return 0

    def tensor_map_encoder(self, dtype: np.dtype, box: tuple[int, ...]) -> Encoder:
        return lambda address, *layout: self.encode(TensorMap(Tensor("", dtype, *layout), box), address)

    def launcher(self, binary: Binary, widths: Sequence[int]) -> Launcher:
        places = [*itertools.pairwise([*itertools.accumulate(widths[:-1], initial=0), None])]
        return lambda blocks, packed, _: self.prepare(binary, blocks, [packed[start:stop] for start, stop in places])()
