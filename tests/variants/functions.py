"""Score and mask functions with random arguments, as features of a `Case`. Between them they take every code path."""

import numpy as np


def t5(score, b, h, p, j, table, buckets):
    """Its slope is 1, and its table's index depends on j - p alone."""
    return score + table[h, buckets[np.clip(j - p, -40, 40) + 40]]


def gated(score, b, h, p, j, gain, rows, columns, floor):
    """It has a slope, which is NaN in some hidden scores, and reads arrays by query, by key, by both and by nothing."""
    new = gain * np.tanh(score / gain) * rows[b, p] + columns[j] * columns[(3 * p + j) % 7] + np.log(j % 5 + floor)
    return np.where((p + j) % 11 == 3, -np.inf, new + np.sqrt(((p + j) % 11 - 3) ** 2 * gain - 0.5))


def documents(b, h, p, j, ids):
    return ids[b, p] == ids[b, j]


def strided(b, h, p, j, reach, is_global):
    """It depends on the head, and on a number. Some of its rows see nothing."""
    return ((abs(p - j) <= reach * (h + 1)) & ((p - j) % 3 != 1) | is_global[j]) & (p % 50 != 7)


def _floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


# From the generator, the batch size, the heads and the most tokens: the option, the function and its arguments.
FEATURES = {
    "t5": lambda rng, batch, heads, n: (
        "score_mod",
        t5,
        {"table": _floats(rng, heads, 16), "buckets": np.sort(rng.integers(0, 16, 81, np.int32))},
    ),
    "gated": lambda rng, batch, heads, n: (
        "score_mod",
        gated,
        {
            "gain": np.array(2.5, np.float32),
            "rows": _floats(rng, batch, n),
            "columns": _floats(rng, n + 7) / 2,
            "floor": float(rng.uniform(0.5, 2)),
        },
    ),
    "documents": lambda rng, batch, heads, n: ("mask_mod", documents, {"ids": np.sort(rng.integers(0, 3, (batch, n)))}),
    "strided": lambda rng, batch, heads, n: (
        "mask_mod",
        strided,
        {"reach": int(rng.integers(5, 40)), "is_global": np.arange(n) < rng.integers(3)},
    ),
}


def add_to(arguments, feature, rng, batch, heads, tokens):
    """Adds a feature to a call's arguments. Its float arrays get gradients."""
    option, function, mod_args = FEATURES[feature](rng, batch, heads, tokens)
    arguments |= {option: function, "mod_args": arguments.get("mod_args", {}) | mod_args}
    if option == "score_mod":
        arguments["mod_grads"] = [name for name, value in mod_args.items() if getattr(value, "dtype", 0) == np.float32]
