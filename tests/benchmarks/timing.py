"""Each benchmark times us and a peer in turn, in one run, and prints the ratio."""

import time
from statistics import median


def compare(name, ours, peer, repeats):
    times = {ours: [], peer: []}
    for _ in range(repeats + 1):
        for function, series in times.items():
            start = time.perf_counter()
            function()
            series.append(time.perf_counter() - start)
    mine, theirs = (1000 * median(series[1:]) for series in times.values())
    print(f"{name}: {mine:.2f} ms, peer {theirs:.2f} ms, {theirs / mine:.1f} times as fast")
