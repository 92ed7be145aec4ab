"""`python -m tools.transformers_sweep [ARCHITECTURE...]`. The exit status is 1 if a model is wrong or crashes."""

import argparse
import collections
import warnings

import transformers

from tools.transformers_sweep import batching
from tools.transformers_sweep.compare import VERDICTS, architectures, check


def main() -> int:
    modules = architectures()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="ARCHITECTURE", help="a folder of transformers.models; default: all"
    )
    parser.add_argument("--batching", action="store_true", help="compare generate_batch with generate instead")
    arguments = parser.parse_args()
    names = arguments.names or list(modules)
    if unknown := [name for name in names if name not in modules]:
        parser.error(f"these do not use the attention interface: {', '.join(unknown)}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: collections.Counter[str] = collections.Counter()
    for name in names:
        findings = (batching.check if arguments.batching else check)(modules[name])
        if not findings:  # it has no language model
            continue
        counts[findings[0].verdict] += 1
        print(f"{name}: {findings[0].verdict}")
        for finding in findings:
            print(f"    {finding.verdict}: {finding.model}: {finding.detail}", flush=True)
    totals = ", ".join(f"{verdict} {counts[verdict]}" for verdict in VERDICTS)
    print(f"Transformers {transformers.__version__}, {counts.total()} architectures: {totals}")
    return int(counts["wrong"] + counts["crashes"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
