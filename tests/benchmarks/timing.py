"""Each benchmark times us and a peer in turn, and prints the ratio: the median of five runs, and their range."""

import time
from statistics import median

RUNS = 5


def speedup(pairs):
    """Of each run's two times, ours first."""
    ratios = [theirs / mine for mine, theirs in pairs]
    return f"{median(ratios):.1f} times as fast ({min(ratios):.1f} to {max(ratios):.1f})"


def _run(ours, peer, repeats):
    times = {ours: [], peer: []}
    for _ in range(repeats + 1):
        for function, series in times.items():
            start = time.perf_counter()
            function()
            series.append(time.perf_counter() - start)
    return [1000 * median(series[1:]) for series in times.values()]


def compare(name, ours, peer, repeats):
    pairs = [_run(ours, peer, repeats) for _ in range(RUNS)]
    mine, theirs = map(median, zip(*pairs, strict=True))
    print(f"{name}: {mine:.2f} ms, peer {theirs:.2f} ms, {speedup(pairs)}")
