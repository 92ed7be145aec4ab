"""The suites. Each module has `SUITES`, and is imported only when one of them runs, since it may need a GPU."""

from importlib import import_module

from analysis.bench.cases import Case

_NAMES = {
    "attention": "grid offset-keys sustained models random variants wide deterministic short few-queries "
    "mma float32 float32-mma float32-random float64",
    "tangents": "tangents",
    "options": "options",
    "search": "search search-cpu",
    "estimates": "estimates",
    "rules": "rules",
    "decode": "decode decode-apart decode-uneven",
    "caches": "caches",
    "chosen_keys": "chosen-keys",
    "prefill": "pages copied-caches mixed drafts",
    "gallery": "gallery flex",
    "shared_gpu": "shared-gpu",
    "host": "host first-call",
    "generate": "generate samples",
    "shared_pages": "shared-pages",
    "model": "model-training model-generation",
    "jax": "jax",
    "cpu": "cpu cpu-busy",
}
MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
ON_GPU = [name for name in MODULES if "cpu" not in name]
SLOW_TO_COMPILE = ("search", "gallery", "flex", "variants", "generate", "samples", "model-training", "model-generation")
SEED = 17  # of the random shapes in the manual


def cases_of(name: str, seed: int = SEED) -> list[Case]:
    suite = import_module(f"{__name__}.{MODULES[name]}").SUITES[name]
    return suite(seed) if callable(suite) else suite
