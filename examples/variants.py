"""Seven kinds of attention, each a few lines of NumPy. `python -m examples.variants` runs them, and draws the masks.

`p` is the query's position and `j` the key's. Later parameters come from `mod_args`, by name.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fa_numba


def t5(score: Any, b: Any, h: Any, p: Any, j: Any, table: Any, buckets: Any) -> Any:
    """Adds a learned number for each head and each bucket of distances."""
    return score + table[h, buckets[np.clip(j - p, -128, 128) + 128]]


def documents(b: Any, h: Any, p: Any, j: Any, ids: Any) -> Any:
    """Causal within each of the documents that share a sequence."""
    return (ids[b, p] == ids[b, j]) & (j <= p)


def prefix_lm(b: Any, h: Any, p: Any, j: Any, prefix: Any) -> Any:
    """Every token sees the whole prompt, and the rest is causal."""
    return (j < prefix[b]) | (j <= p)


def neighbourhood(height: int, width: int, radius: int) -> Callable[..., Any]:
    """Each pixel of an image sees a square round it, which moves inwards at the borders."""

    def is_near(b: Any, h: Any, p: Any, j: Any) -> Any:
        row, column = np.clip(p // width, radius, height - 1 - radius), np.clip(p % width, radius, width - 1 - radius)
        return (abs(row - j // width) <= radius) & (abs(column - j % width) <= radius)

    return is_near


def dilated_window(b: Any, h: Any, p: Any, j: Any, reach: Any) -> Any:
    """Every fourth key, up to `reach` positions away."""
    return (abs(p - j) <= reach) & ((p - j) % 4 == 0)


def block_diffusion(b: Any, h: Any, p: Any, j: Any, length: Any) -> Any:
    """A noisy text and then its clean copy, in blocks of 32. Each block sees itself, and the clean blocks before it."""
    own, other = np.where(p < length, p, p - length) // 32, np.where(j < length, j, j - length) // 32
    return ((other == own) & ((p < length) == (j < length))) | ((other < own) & (j >= length))


def draft_tree(b: Any, h: Any, p: Any, j: Any, ends: Any) -> Any:
    """Each token sees its ancestors. Tokens are in depth-first order, and the subtree of `j` ends before `ends[j]`."""
    return (j <= p) & (p < ends[j])


def t5_buckets() -> np.ndarray:
    """The bucket of each `j - p` from -128 to 128: one for each short distance, and then logarithmically wider ones."""
    offsets = np.arange(-128, 129)
    far = 8 + (np.log2(np.maximum(abs(offsets), 8) / 8) * 2).astype(np.int32)
    return (np.where(abs(offsets) < 8, abs(offsets), np.minimum(far, 15)) + 16 * (offsets > 0)).astype(np.int32)


def subtree_ends(n: int, depth: int) -> np.ndarray:
    """For a text whose last token is the root of a binary tree of drafts, with `depth` levels."""

    def sizes(levels: int) -> list[int]:
        return [2**levels - 1, *sizes(levels - 1) * 2] if levels else []

    root = n - 2**depth + 1
    return np.concatenate([np.full(root, n), np.arange(root, n) + sizes(depth)]).astype(np.int32)


def gallery(batch: int, heads: int, n: int) -> dict[str, dict[str, Any]]:
    """The options of each variant, with example arguments. `n` is a power of two, from 256 on."""
    rng, width = np.random.default_rng(0), 2 ** (n.bit_length() // 2)
    table = rng.standard_normal((heads, 32), np.float32)
    ids = np.stack([np.searchsorted(np.sort(rng.integers(n, size=7)), np.arange(n)) for _ in range(batch)])
    prefix = rng.integers(n // 8, n // 2, batch, np.int32)
    return {
        "T5 buckets": {"score_mod": t5, "mod_args": {"table": table, "buckets": t5_buckets()}},
        "documents": {"mask_mod": documents, "mod_args": {"ids": ids.astype(np.int32)}},
        "prefix-LM": {"mask_mod": prefix_lm, "mod_args": {"prefix": prefix}},
        "2-D neighbourhood": {"mask_mod": neighbourhood(n // width, width, radius=6), "mod_args": {}},
        "dilated window": {"mask_mod": dilated_window, "mod_args": {"reach": n // 8}},
        "block diffusion": {"mask_mod": block_diffusion, "mod_args": {"length": n // 2}},
        "draft tree": {"mask_mod": draft_tree, "mod_args": {"ends": subtree_ends(n, min(n.bit_length() - 3, 9))}},
    }


def draw(path: Path, n: int = 2048, tile: int = 128) -> None:
    """Each mask, over its tiles. With equal scores, the weights show the mask."""
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = {"skipped": "#ffffff", "partial": "#fdd9a8", "full": "#a9cbe8"}
    figure, zeros = Figure((11, 6), layout="constrained"), np.zeros((n, 1))
    panels = figure.subplots(2, 4).ravel()
    for axes, (name, options) in zip(panels, gallery(1, 1, n).items(), strict=False):
        weights = fa_numba.reference.attention_weights(zeros, zeros, **options)[0, 0]
        if "score_mod" in options:
            axes.imshow(np.log(weights[:256, :256]), "Blues")
            name += ": the bias, enlarged"
        else:
            tiles = (weights > 0).reshape(n // tile, tile, n // tile, tile)
            states = tiles.any((1, 3)).astype(int) + tiles.all((1, 3))
            axes.imshow(states, ListedColormap([*colours.values()]), vmin=0, vmax=2, extent=(0, n, n, 0))
            in_partial = (weights > 0) & (states == 1).repeat(tile, 0).repeat(tile, 1)
            axes.imshow(in_partial, ListedColormap(["#00000000", "#9c4a00"]), extent=(0, n, n, 0))
        axes.set(title=name, xticks=[], yticks=[], xlabel="keys", ylabel="queries")
    panels[-1].axis("off")
    legend = [Patch(facecolor=colour, edgecolor="grey", label=f"{state} tile") for state, colour in colours.items()]
    panels[-1].legend(handles=[*legend, Patch(color="#9c4a00", label="its live scores")], loc="center", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2048, 2, 64), np.float32)
    for name, options in gallery(batch=1, heads=2, n=2048).items():
        error = abs(fa_numba.attention(q, k, v, **options) - fa_numba.reference.attention(q, k, v, **options)).max()
        print(
            f"{name:18} error {error:.0e}, on an H100: {fa_numba.explain(q, k, v, gpu='H100', **options).forward.tiles}"
        )
    draw(path := Path(sys.argv[1] if sys.argv[1:] else "variants.png"))
    print(f"drew {path}")


if __name__ == "__main__":
    main()
