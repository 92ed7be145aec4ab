"""Where the JAX tests put their arrays, and how they run a `Case` through JAX."""

import os

import numpy as np
import pytest

from fa_numba import BlockMask

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other tests share the card
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 4)

from fa_numba.integrations.jax import attention  # noqa: E402

SHAPES = (2, 40, 4, 64), (2, 50, 2, 64), (2, 50, 2, 64)
everywhere = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
cpu_only = pytest.mark.parametrize("place", ["cpu"], indirect=True)
gpu_only = pytest.mark.parametrize("place", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def dtype_on(place):
    """float32 on the CPU, and on a GPU float16, whose kernels the other tests have compiled."""
    return "float32" if place == "cpu" else "float16"


def randn(place, *shapes):
    rng = np.random.default_rng(0)
    return [jax.numpy.asarray(rng.standard_normal(shape).astype(dtype_on(place))) for shape in shapes]


def plain(*inputs, **options):
    """JAX's own attention, in full float32."""
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*(x.astype(np.float32) for x in inputs), **options)


def with_gradients(function):
    """A function that returns the output, and each input's gradient under a fixed random `dout`."""

    def both_passes(*inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, *backward(np.random.default_rng(1).standard_normal(out.shape).astype(np.float16).astype(out.dtype))

    return both_passes


def split(inputs):
    """Returns the arrays among a `Case`'s inputs, and a function of them that gives every result by name."""
    options = {name: value for name, value in inputs.items() if name not in ("bias_grad", "mod_grads", "mod_args")}
    arrays = {name: options.pop(name) for name, value in inputs.items() if isinstance(value, np.ndarray)}
    mod_args = inputs.get("mod_args", {})
    learned = [
        name for name in ("q", "k", "v", "bias", "sinks", *inputs.get("mod_grads", ())) if name in arrays | mod_args
    ]
    if "block_mask" in options:
        arrays["block_mask"] = options.pop("block_mask").blocks

    def forward(arrays):
        given = {name: array for name, array in arrays.items() if name not in ("dout", "dlse", *mod_args)}
        if "block_mask" in given:
            given["block_mask"] = BlockMask(given["block_mask"], inputs["block_mask"].block_size)
        return attention(**given, **options, mod_args={name: arrays[name] for name in mod_args}, return_lse=True)

    def results(arrays):
        (out, lse), backward = jax.vjp(lambda some: forward(arrays | some), {name: arrays[name] for name in learned})
        (gradients,) = backward((arrays["dout"], arrays.get("dlse", jax.numpy.zeros_like(lse))))
        return {"out": out, "lse": lse} | {f"d{name}": gradient for name, gradient in gradients.items()}

    return arrays | mod_args, results


def assert_close(results, expected):
    """To within four roundings in norm, of each result's dtype. For float32, sums in any order need forty."""
    for (path, result), exact in zip(jax.tree.leaves_with_path(results), jax.tree.leaves(expected), strict=True):
        assert result.shape == exact.shape
        roundings, eps = 40 if result.dtype == np.float32 else 4, float(jax.numpy.finfo(result.dtype).eps)
        result, exact = np.asarray(result, np.float64), np.asarray(exact, np.float64)
        error, size = np.linalg.norm(result - exact), np.linalg.norm(exact)
        assert error <= roundings * eps / 2 * size, f"result {jax.tree_util.keystr(path)}: {error / size:.2g}"
