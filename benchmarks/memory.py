"""Peak memory of a large fit, above the idle process with the data loaded. Linux only."""

import json
import re
from pathlib import Path

import jaxem
from benchmarks.timing import blobs, in_new_process

SHAPE = (4_000_000, 16, 64)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def memory(gpu):
    print("Default GMM, {:,} x {}, K = {}, float32, 5 iterations: host memory".format(*SHAPE))
    if not Path("/proc/self/status").exists():
        print("  skipped, needs Linux")
        return
    extra, size = in_new_process(__name__)[1]
    print(f"  => peak {extra / 1e6:.0f} MB above idle, {extra / size:.2f}x the data")


if __name__ == "__main__":
    x = blobs(*SHAPE, separation=2)
    idle = resident("VmRSS")
    jaxem.fit(jaxem.GMM(SHAPE[2]), x, max_iter=5, progress=False)
    print(json.dumps([resident("VmHWM") - idle, x.nbytes]))
