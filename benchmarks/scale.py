"""A GMM on a file of 8 GB, beside the same rows in memory. Linux only; needs 20 GB of memory."""

import functools
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import jaxem
from benchmarks.iterations import identities, jaxem_fit
from benchmarks.memory import resident
from benchmarks.timing import blobs, in_new_process, race, seconds

ROWS, COLUMNS, K = 2**27, 16, 8
SHORT, LONG = 1, 3


def streaming(gpu, n_rows=ROWS):
    print(f"Full GMM on a cached file, {n_rows:,} x {COLUMNS}, K = {K}, float32")
    if not Path("/proc/self/status").exists():
        print("  skipped, needs Linux")
        return
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.npy"
        write(file, n_rows)
        runs = [("file", n_rows), ("file", n_rows // 10), ("memory", n_rows), ("default", n_rows)]
        whole, tenth, memory, default = (in_new_process(__name__, file, *run)[1] for run in runs)
    for name, found in {"file": whole, "a tenth of it": tenth, "in memory": memory}.items():
        print(
            f"  {name:<20}iteration {found['iteration']:.2f} s, {LONG} iterations "
            f"{found['fit']:.1f} s, own memory {found['peak'] / 1e6:.0f} MB"
        )
    print(
        f"  {'default fit':<20}{default['fit']:.0f} s for {default['passes']} passes, own memory "
        f"{default['peak'] / 1e6:.0f} MB"
    )
    print(
        f"  => {memory['iteration'] / whole['iteration']:.0%} of the in-memory rows per second; "
        f"ten times the rows take {whole['fit'] / tenth['fit']:.1f} times as long",
        flush=True,
    )


def write(file, n_rows, step=2**22):
    rows = np.lib.format.open_memmap(file, "w+", np.float32, (n_rows, COLUMNS))
    base, rng = blobs(step, COLUMNS, K, separation=1.5), np.random.default_rng(1)
    for start in range(0, n_rows, step):
        run = rows[start : start + step]
        run[:] = base[: len(run)] + 0.1 * rng.standard_normal((len(run), 1), np.float32)
    rows.flush()


def measure(file, how, n_rows):
    """Own memory is the anonymous part of the resident set, which leaves out the file cache."""
    peak = [0]

    def watch():
        while True:
            peak[0] = max(peak[0], resident("RssAnon"))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    x = np.load(file, mmap_mode=None if how == "memory" else "r")[:n_rows]
    if how == "default":
        elapsed, fit = seconds(lambda: jaxem.fit(jaxem.GMM(K), x, progress=False))
        return {"fit": elapsed, "passes": fit.n_passes, "peak": peak[0]}
    init = {"mean": np.array(x[:K]), "covariance": identities(x, K)}
    jaxem_fit(jaxem.GMM(K), x, init, 0)  # Compiles, and brings the file into the cache.
    calls = {n: functools.partial(jaxem_fit, jaxem.GMM(K), x, init, n) for n in (SHORT, LONG)}
    short, long = (min(times[:2]) for times in race(calls, 1).values())
    return {"iteration": (long - short) / (LONG - SHORT), "fit": long, "peak": peak[0]}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
