"""Lower bounds on traffic, for attention with no mask. docs/io-analysis.md has the argument."""


def compulsory_traffic(n: int, n_k: int, d: int, d_v: int, *, backward: bool = False) -> int:
    """Every input read once and every result written once."""
    qkv = n * d + n_k * (d + d_v)
    return (2 * qkv if backward else qkv) + n * d_v


def lower_bound(n: int, n_k: int, d: int, d_v: int, sram: int, *, backward: bool = False) -> float:
    """Assumes ordinary dot products, and one accumulator for each word of the output, or of dQ if `backward`."""
    # The words that a query holds in SRAM, times those that a key holds. Where V is wider than K, it pays to take d of
    # its columns at a time and compute the scores again for each piece.
    product = (2 * d + d_v) * (d + d_v) if backward else (d + d_v) ** 2 if d_v <= d else 4 * d * d_v
    scores_per_segment = max(sram**2 / product, 2 * sram)
    accumulators = n * (d if backward else d_v)
    whole_scores = n * n_k * sram / scores_per_segment - sram - accumulators
    # For a small SRAM it is tighter to count the multiplications of one matrix product: Q K', or dO V' if backward.
    depth = d_v if backward else d
    multiplications = n * n_k * depth * sram / (sram**2 / depth + 2 * sram**1.5) - sram
    return max(compulsory_traffic(n, n_k, d, d_v, backward=backward), whole_scores, multiplications)
