"""The loss of pretrained models against `p`, beside the `p` that `probe` suggests from another batch.

python -m bench.probe_rates > bench/results/probe.csv
"""

import sys
import time
from collections.abc import Iterator

import pandas as pd
import torch

import structdrop as sd

from .language_losses import CAUSAL, MASKED, load, rise
from .machine import describe

RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3)


def measure(name: str) -> Iterator[dict[str, object]]:
    torch.manual_seed(0)
    model, probed, other = load(name, 4, 64)
    sd.attach(model, sd.ProbDropBlock(), where="block")
    after_blocks = round(rise(model, other, 0.1), 4)
    sd.detach(model)
    sd.attach(model, sd.ProbDropBlock(0.1))
    start = time.perf_counter()
    suggested = sd.probe(model, probed).suggested_p
    common = {"model": name, "suggested_p": suggested, "probe_seconds": round(time.perf_counter() - start)}
    common["rise_after_blocks"] = after_blocks
    for p in sorted({*RATES, suggested}):
        yield common | {"p": p, "rise": round(rise(model, other, p), 4), **describe("cpu")}


def main() -> None:
    rows = [row for name in (*MASKED, *CAUSAL) for row in measure(name)]
    pd.DataFrame(rows, dtype=object).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    main()
