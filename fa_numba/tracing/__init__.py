"""Turns a user's `score_mod` or `mask_mod` into an expression graph, and analyses it. It knows nothing of GPUs.

| Module | Job |
|---|---|
| `graph` | The flat graph, its primitives, and `evaluate`, which every back end drives |
| `terms` | Builds graphs |
| `tracer` | Calls the function on stand-ins that record what is done to them |
| `semantics` | NumPy's operations in terms of the primitives |
| `on_arrays` | The primitives on NumPy arrays, which defines them |
| `dependence`, `derivatives`, `bounds` | What each node depends on, its slopes, and its range over a tile |
"""
