"""That time is linear in N and in K, and that memory does not grow with N x K. Linux only."""

import json
import sys
from pathlib import Path

import numpy as np

import jaxem
from benchmarks.iterations import gaussian_start, jaxem_fit
from benchmarks.memory import resident
from benchmarks.timing import blobs, in_new_process, ms, seconds

SHAPE = (2**18, 8, 16)
MODELS = {
    "k-means": lambda x, k: (jaxem.KMeans(k), x[:k]),
    "diagonal GMM": lambda x, k: (jaxem.GMM(k, "diag"), gaussian_start(x, k, "diag")),
    "full GMM": lambda x, k: (jaxem.GMM(k), gaussian_start(x, k, "full")),
}

# Ten times the work may take this many times as long, which allows for caches and noise.
MOST_TIME = 15
# More components may add this share of one array of N x K numbers.
MOST_MEMORY = 0.1


def growth(gpu, shape=SHAPE):
    n, d, k = shape
    print(f"Growth from {n:,} x {d}, K = {k}, to ten times N and then ten times K, float32")
    if not Path("/proc/self/status").exists():
        print("  skipped, needs Linux")
        return
    sizes = [(n, d, k, 20), (10 * n, d, k, 4), (10 * n, d, 10 * k, 2)]
    for name in MODELS:
        times, peaks = np.transpose([in_new_process(__name__, name, *size)[1] for size in sizes])
        by_n, by_k = times[1:] / times[:-1]
        share = (peaks[2] - peaks[1]) / (4 * 10 * n * 10 * k)
        holds = max(by_n, by_k) <= MOST_TIME and share <= MOST_MEMORY
        print(
            f"  {name:<14}iteration {', '.join(f'{ms(t):g}' for t in times)} ms; "
            f"peak {', '.join(f'{p / 1e6:.0f}' for p in peaks)} MB\n"
            f"  => {by_n:.1f}x for N, {by_k:.1f}x for K, and {share:.1%} of an N x K array: "
            f"{'holds' if holds else 'FAILS'}",
            flush=True,
        )


def measure(name, n, d, k, n_iter):
    """The seconds of an iteration, and the peak bytes above the process with its data loaded."""
    x = blobs(n, d, k)
    model, init = MODELS[name](x, k)
    idle = resident("VmRSS")
    _, short, long = (seconds(jaxem_fit, model, x, init, i)[0] for i in (0, 0, n_iter))
    return (long - short) / n_iter, resident("VmHWM") - idle


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], *map(int, sys.argv[2:]))))
