"""Turns a user's `score_mod` or `mask_mod` into an expression graph, and analyses it. It knows nothing of GPUs.

| Module | Job |
|---|---|
| `graph` | The flat graph, its primitives, and `evaluate`, which every back end drives |
| `terms` | Builds graphs |
| `tracer`, `recording`, `steps` | Call the function on stand-ins, record what is done to them, and build its graph |
| `forms` | The functions, methods and operators that are accepted |
| `values`, `semantics`, `indexing`, `formulas` | What those mean: their dtypes, and their primitives |
| `precision` | Which float64 arithmetic may be done in float32 |
| `on_arrays` | The primitives on NumPy arrays, which defines them |
| `dependence`, `derivatives`, `bounds` | What each node depends on, its slopes, and its range over a tile |
| `overruns` | Finds reads past the end of an array |
"""
