"""One of several processes that fit one Gaussian mixture, each to its own rows.

Start it once on each host:

    python fit.py --coordinator HOST:PORT --processes 2 --process 0 --rows part-0.npy

The coordinator is the first process. Under Slurm or Open MPI, or on a TPU pod, a bare
`jax.distributed.initialize()` finds all of this for itself.
"""

import argparse

import jax
import numpy as np

import jaxem

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", required=True)
parser.add_argument("--processes", type=int, required=True)
parser.add_argument("--process", type=int, required=True)
parser.add_argument("--rows", help="this process's .npy file; by default, simulated rows")
options = parser.parse_args()

# Without a bind address the coordinator would listen on every interface.
jax.distributed.initialize(
    options.coordinator,
    options.processes,
    options.process,
    coordinator_bind_address=options.coordinator,
)
if options.rows:
    rows = np.load(options.rows, mmap_mode="r")
else:  # Each process sees one group alone, and only together do they see the mixture.
    rows = np.random.default_rng(options.process).normal(5 * options.process, size=(50_000, 2))

mesh = jax.make_mesh((jax.device_count(),), ("rows",))
fit = jaxem.fit(jaxem.GMM(options.processes), rows, mesh=mesh)
if jax.process_index() == 0:
    print(fit)
