"""Timing and printing that every suite shares."""

import importlib.util
import json
import subprocess
import sys
import time

import numpy as np


def blobs(n, d, k, separation=0.5, seed=0, dtype=np.float32):
    """Overlapping Gaussian groups, on which EM and Lloyd's algorithm need many iterations."""
    rng = np.random.default_rng(seed)
    centres = (separation * rng.normal(size=(k, d))).astype(dtype)
    x = rng.standard_normal((n, d), dtype)
    for start in range(0, n, 1 << 16):
        rows = x[start : start + (1 << 16)]
        rows += centres[rng.integers(k, size=len(rows))]
    return x


def seconds(function, *args):
    """How long one call takes, and its result."""
    # A library's idle threads spin for a while, which would slow the next contender.
    time.sleep(0.1)
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def installed(contenders):
    """The contenders whose library can be imported. Each name begins with its module's."""
    found = {}
    for name, contender in contenders.items():
        if importlib.util.find_spec(name.split()[0]) is None:
            print(f"  {name}: skipped, not installed")
        else:
            found[name] = contender
    return found


def race(contenders, repeats):
    """Each contender's first time, best later time and result. They take turns."""
    cold = {name: seconds(call) for name, call in contenders.items()}
    warm = [{name: seconds(call)[0] for name, call in contenders.items()} for _ in range(repeats)]
    return {name: (t, min(w[name] for w in warm), result) for name, (t, result) in cold.items()}


def in_new_process(module, *arguments):
    """Run `python -m module` afresh. Returns the process's seconds and the JSON it printed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    elapsed, done = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.PIPE))
    return elapsed, json.loads(done.stdout)


def show(rows):
    """Print each contender's figures, then compare jaxem's first with the best peer's."""
    for name, figures in rows.items():
        print(f"  {name:<20}" + "".join(f"{label} {v:<12.7g}" for label, v in figures.items()))
    times = {name: next(iter(figures.values())) for name, figures in rows.items()}
    ours = times.pop("jaxem")
    if times:
        peer = min(times, key=times.get)
        print(f"  => {times[peer] / ours:.2f}x the speed of {peer}", flush=True)


def ms(value):
    """Seconds as milliseconds, to three digits."""
    return float(f"{1000 * value:.3g}")
