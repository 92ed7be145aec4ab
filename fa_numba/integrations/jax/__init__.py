"""Attention on JAX's arrays, under its transformations.

| Module | Job |
|---|---|
| `functions`, `nn`, `flax`, `merging` | The public functions |
| `finite_masking` | What JAX and Flax give a query whose keys are all hidden |
| `autodiff` | The derivative |
| `primitive` | A pass as a JAX primitive: its types, and its rule for `vmap` |
| `partitioner`, `sharding`, `meshes` | Divide a pass between devices |
| `lowering` | One device's part, as calls to XLA's foreign function interface (FFI) |
| `handlers`, `callbacks`, `ffi` | What those calls run, how XLA reaches it, and XLA's C structures |
| `passes` | What all of these know of a pass |
"""

from fa_numba.integrations.jax.flax import flax_attention
from fa_numba.integrations.jax.functions import attention
from fa_numba.integrations.jax.merging import merge_attention
from fa_numba.integrations.jax.nn import dot_product_attention

__all__ = ["attention", "dot_product_attention", "flax_attention", "merge_attention"]
