"""Random inputs from a short description.

A kernel is compiled for each dtype, head size and set of `features`, which takes seconds; some back ends also have one
for calls with no band at all. Lengths, strides, heads, window sizes and seeds cost nothing. So tests vary the latter
freely, and reuse the former.
"""

import dataclasses
import zlib

import ml_dtypes
import numpy as np
import pytest

from fa_numba import BlockMask
from tests.variants import functions

EXHAUSTIVE = False  # set by --exhaustive; merely collecting the full grid takes many seconds

FEATURES = (
    *("softcap", "alibi", "bias", "mask", "block_mask", "sinks", "dropout", "padded", "packed"),
    *("dlse", "deterministic"),
)
MOD_FEATURES = tuple(functions.FEATURES)  # at most one score_mod and one mask_mod in a case
NOT_WITH_PACKED = {"bias", "mask", "block_mask", "padded"}

# With no feature and with the four that hard inputs need alone, these hold each pair of features in each state.
ALONE = ("packed", "padded", "mask", "dropout")
PAIRWISE = (
    "softcap alibi bias mask padded",
    "softcap mask block_mask sinks padded deterministic",
    "alibi bias mask block_mask sinks dropout padded dlse",
    "bias block_mask dlse deterministic",
    "softcap alibi sinks dropout packed dlse deterministic",
)

# The head sizes, other than the default of 64, that have tiles of their own.
D128, D256, D512 = {"d": 128, "dtype": "bfloat16"}, {"d": 256}, {"d": 512, "dtype": "bfloat16"}
TUNED = (D128, {"d": 96, "dtype": "bfloat16"}, {"d": 192}, {"d": 192, "d_v": 128, "dtype": "bfloat16"}, D256)


@dataclasses.dataclass(frozen=True)
class Case:
    n_q: int = 130
    n_k: int = 130
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    d: int = 64
    d_v: int | None = None
    dtype: str = "float16"
    features: str = ""  # words of FEATURES
    layout: str = "bshd"
    causal: bool = False
    align: str = "bottom_right"
    window: tuple | None = None
    scale: float | None = None
    seed: int = 0

    def __str__(self):
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        words = [str(getattr(self, name)) if name in _PLAIN else f"{name}={getattr(self, name)}" for name in changed]
        return ",".join(words).replace(", ", ":").replace(" ", "+").replace("=True", "") or "plain"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def inputs(self):
        """The keyword arguments of `Target.check`. For packed sequences, n_q and n_k are their mean lengths."""
        rng = np.random.default_rng(zlib.crc32(str(self).encode()))
        features = self.features.split()
        assert set(features) <= {*FEATURES, *MOD_FEATURES}
        packed = "packed" in features
        batch, n_q, n_k = (1, self.batch * self.n_q, self.batch * self.n_k) if packed else self._scores(0, 2, 3)
        kv_heads, d_v = self.kv_heads or self.heads, self.d_v or self.d
        axes = self.layout.replace("b", "") if packed else self.layout

        def array(heads, tokens, d):
            extents = {"b": batch, "h": heads, "s": tokens, "d": d}
            return normal(rng, [extents[axis] for axis in axes], self.dtype)

        arguments = {"q": array(self.heads, n_q, self.d), "k": array(kv_heads, n_k, self.d)}
        arguments |= {"v": array(kv_heads, n_k, d_v), "dout": array(self.heads, n_q, d_v), "layout": axes}
        arguments |= {"causal": self.causal, "align": self.align, "window": self.window, "scale": self.scale}
        if "dlse" in features:
            shape = (self.heads, n_q) if packed else (batch, self.heads, n_q)
            arguments["dlse"] = normal(rng, shape, np.float64 if self.dtype == "float64" else np.float32)
        for feature in features:
            if feature in MOD_FEATURES:
                functions.add_to(arguments, feature, rng, self.batch, self.heads, max(n_q, n_k))
            arguments |= self._options(feature, rng)
        return arguments

    def _scores(self, *axes):
        return tuple((self.batch, self.heads, self.n_q, self.n_k)[axis] for axis in axes)

    def _options(self, feature, rng):
        pairs = [extent if rng.random() < 0.6 else 1 for extent in self._scores(0, 1)]  # the rest broadcast
        match feature:
            case "softcap":
                return {"softcap": float(rng.choice([1.5, 5, 30]))}
            case "alibi":
                shape = self._scores(0, 1) if rng.random() < 0.5 else self.heads
                return {"alibi_slopes": (2 ** -rng.uniform(2, 8, shape)).astype(np.float32)}
            case "bias":
                return {"bias": normal(rng, (*pairs, self.n_q, self.n_k), self.dtype), "bias_grad": True}
            case "mask":
                return {"mask": rng.random((*pairs, self.n_q, self.n_k)) < 0.7}
            case "block_mask":
                size = tuple(map(int, rng.choice([16, 32, 48, 64, 128], 2)))
                return {"block_mask": random_blocks(rng, pairs, self.n_q, self.n_k, size, density=0.6)}
            case "sinks":
                return {"sinks": normal(rng, self.heads, np.float32) + 2}
            case "dropout":
                return {"dropout_p": float(rng.choice([0.1, 0.5])), "seed": int(rng.integers(2**64, dtype=np.uint64))}
            case "padded":
                lengths = (rng.integers(n // 3, n + 1, self.batch, np.int32) for n in (self.n_q, self.n_k))
                return dict(zip(("seqlens_q", "seqlens_k"), lengths, strict=True))
            case "packed":
                offsets = (_offsets(rng, self.batch, self.batch * n) for n in (self.n_q, self.n_k))
                return dict(zip(("cu_seqlens_q", "cu_seqlens_k"), offsets, strict=True))
            case "deterministic":
                return {"deterministic": True}
        return {}


_PLAIN = ("dtype", "features", "layout", "align")  # whose values need no name


def cases(*usual, long=(), wide=(), exhaustive=()):
    """Runs a test with each of these as `case`, on the targets that promise its dtype and head size."""
    groups = (usual, ()), (long, pytest.mark.long), (wide, pytest.mark.wide), (exhaustive if EXHAUSTIVE else (), ())
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=str(case), marks=marks) for group, marks in groups for case in group]
    )


def forward_only(inputs):
    backward = ("dout", "dlse", "deterministic", "bias_grad", "mod_grads")
    return {name: value for name, value in inputs.items() if name not in backward}


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def int32(*values):
    return np.array(values, np.int32)


def random_blocks(rng, pairs, n_q, n_k, size, density):
    """The first block of the last row is always live, so that some score is."""
    blocks = rng.random((*pairs, -(-n_q // size[0]), -(-n_k // size[1]))) < density
    blocks[..., -1:, :1] = True
    return BlockMask(blocks, size)


def _offsets(rng, sequences, tokens):
    return int32(0, *np.sort(rng.integers(0, tokens + 1, sequences - 1)), tokens)


def _blank(shape, dtype):
    """NaN, -1 or a boolean that is not 0 or 1: whatever reads outside a view goes wrong."""
    return np.full(int(np.prod(shape)) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


def _shifted(elements):
    return lambda array: _blank(array.size + elements, array.dtype)[elements:].reshape(array.shape)


def _stepped(array):
    return _blank([2 * extent for extent in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]


def _in_wider_rows(spare):
    return lambda array: _blank((*array.shape[:-1], array.shape[-1] + spare), array.dtype)[..., : array.shape[-1]]


_VIEWS = {
    "shifted by 1": _shifted(1),
    "shifted by 2": _shifted(2),
    "shifted by 3": _shifted(3),
    "rows 1 wider": _in_wider_rows(1),
    "rows 8 wider": _in_wider_rows(8),
    "reversed": lambda array: np.flip(_blank(array.shape, array.dtype)),
    "outer axes reversed": lambda array: np.flip(_blank(array.shape, array.dtype), range(array.ndim - 1)),
    "stepped": _stepped,
    "transposed": lambda array: _blank(array.shape[::-1], array.dtype).T,
}
VIEWS = tuple(_VIEWS)


def viewed(value, view):
    """An equal argument that lies differently in memory."""
    if isinstance(value, BlockMask):
        return BlockMask(viewed(value.blocks, view), value.block_size)
    if isinstance(value, dict):
        return {name: viewed(each, view) for name, each in value.items()}
    if not isinstance(value, np.ndarray) or not value.ndim:
        return value
    array = _VIEWS[view](value)
    array[...] = value
    return array


def assert_same_bits(results, others, names=None):
    for name in names or results:
        np.testing.assert_array_equal(_bits(results[name]), _bits(others[name]), name, strict=True)


def _bits(array):
    return array.view(f"u{array.itemsize}")
