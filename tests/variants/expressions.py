"""Seeded random functions, which run both on NumPy's index grids and under the tracer."""

import numpy as np

from fa_numba.tracing.on_arrays import evaluate_on_arrays

_LARGE = (2**31 - 1, -(2**31), 2**30, 65537, 1 << 20)
_INTEGERS = (
    *("({i} + {i})", "({i} - {i})", "({i} * {i})", "({i} // {i})", "({i} % {i})", "abs({i})", "(-{i})", "(~{i})"),
    *("({i} // {c})", "({i} % {c})", "({i} + {c})", "({i} * {c})", "({i} >> {c})", "({i} << {c})", "({i} + {large})"),
    *("({i} & {i})", "({i} | {i})", "({i} ^ {i})", "({i} & {c})", "({i} >> {i})", "({i} << {i})", "({i} * {large})"),
    *("np.minimum({i}, {i})", "np.maximum({i}, {c})", "np.clip({i}, -9, 20)", "np.where({m}, {i}, {i})"),
    *("ids[{i} % 64]", "ids[np.clip({i}, -64, 63)]", "wide[{i} % 64]", "{i}.astype(np.int32)", "{i}.astype(np.int64)"),
    *("np.clip(np.where({f} < 1e9, 7.5, -2.5) * {c}, -99, 99).astype(np.int32)", "{m}.astype(np.int32)", "({i} + n)"),
    *("{i}.astype(np.int8).astype(np.int32)", "np.fmod({i}, {i})", "({i} ** 3)"),
)
_FLOATS = (
    *("({f} + {f})", "({f} - {f})", "({f} * {f})", "({f} / {f})", "abs({f})", "(-{f})", "np.floor({f})", "({f} * 0.3)"),
    *("np.minimum({f}, {f})", "np.maximum({f}, 2.5)", "np.where({m}, {f}, {f})", "np.sqrt({f})", "np.exp2({f})"),
    *("np.log2({f})", "np.tanh({f})", "np.sin({f})", "np.cos({f})", "{i}.astype(np.float32)", "odd[{i} % 64]"),
    *("({f} % {f})", "({f} % 2.2)", "({f} // {f})", "np.fmod({f}, 3)", "np.round({f})", "np.trunc({f})", "({i} * 0.3)"),
    *("np.exp({f})", "np.log({f})", "np.log1p({f})", "np.expm1({f})", "np.power(abs({f}), smooth[j])"),
    *("{f}.astype(np.float64)", "{f}.astype(np.float32)", "{f}.astype(np.float16).astype(np.float32)"),
)
_MASKS = (
    *("({i} < {i})", "({i} <= {i})", "({i} == {i})", "({i} != {i})", "({i} > {c})", "({i} >= {c})", "({i} == {c})"),
    *("({f} < {f})", "({f} >= {f})", "({f} == {f})", "({f} != {f})", "({f} > {c})"),
    *("({m} & {m})", "({m} | {m})", "({m} ^ {m})", "(~{m})", "({m} == {m})", "np.where({m}, {m}, {m})") * 2,
)
_LEAVES = {
    "i": ("p", "j", "p", "j", "(p - j)", "(j - p)", "(j + h)", "(p + b)", "ids[j]", "ids[p]"),
    "f": ("(p - j).astype(np.float32)", "odd[j]", "odd[p]", "smooth[j]", "smooth[p]"),
    "m": ("(j <= p)", "(ids[p] == ids[j])", "(j < 20)"),
}
SIZE = 64


def random_source(rng, kind, depth):
    """Python for a value of the kind "i", "f" or "m": an integer, a float or a boolean."""
    if kind == "c":
        return str(rng.choice([-7, -1, 0, 1, 2, 3, 4, 5, 8, 15, 16, 31, 32, 40]))
    if kind == "large":
        return str(rng.choice(_LARGE))
    if depth == 0:
        return str(rng.choice(_LEAVES[kind]))
    first, *others = str(rng.choice({"i": _INTEGERS, "f": _FLOATS, "m": _MASKS}[kind])).split("{")
    holes = (other.split("}") for other in others)
    return first + "".join(random_source(rng, hole, rng.integers(depth // 2, depth)) + rest for hole, rest in holes)


def as_mask_mod(source):
    return eval(f"lambda b, h, p, j, ids, wide, odd, smooth, n: {source}", {"np": np})


def random_arguments(rng, size=SIZE):
    """`wide` needs all of int64, and `odd` has infinities and NaNs."""
    odd = np.repeat(rng.choice([0.0, -0.0, 1.5, -2, 3e38, np.inf, -np.inf, np.nan, 7], size // 4), 4)
    return {
        "ids": np.sort(rng.integers(-2, 6, size, np.int32)),
        "wide": np.repeat(rng.choice([0, 1, -1, 2**32, 2**62, -(2**63), 2**63 - 1, 5], size // 8), 8),
        "odd": odd.astype(np.float32),
        "smooth": np.linspace(-3, 9, size, dtype=np.float32),
        "n": int(rng.integers(-9, 9)),
    }


def grids(size=SIZE, shift=0):
    """b, h, p and j by name."""
    numbers = np.arange(2), np.arange(2), np.arange(size) + shift, np.arange(size)
    return {name: grid.astype(np.int32) for name, grid in zip("bhpj", np.ix_(*numbers), strict=True)}


def dense(graph, inputs, mod_args, real=np.float32):
    """The graph's first output at every index."""
    shape = np.broadcast_shapes(*(grid.shape for grid in inputs.values()))
    return np.broadcast_to(evaluate_on_arrays(graph, inputs, mod_args, real)[0], shape)
