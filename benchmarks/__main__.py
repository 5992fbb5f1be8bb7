"""Run the benchmark: python -m benchmarks [--gpu] [suite ...]."""

import argparse
import os
import platform
import sys
import warnings

# Fresh pages are slow on some virtual machines, which would make peers look worse than they are.
ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "20000000000",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONWARNINGS": "ignore",
}


def main():
    if not ENVIRONMENT.keys() <= os.environ.keys():
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], ENVIRONMENT | dict(os.environ)
        )

    import jax

    from benchmarks import (
        defaults,
        density,
        estimators,
        families,
        gpu,
        growth,
        iterations,
        latency,
        memory,
        online,
        paths,
        reduction,
        scale,
        sequences,
        sweep,
    )

    on_cpu = [
        *(iterations.gmm, iterations.diagonal, iterations.kmeans, sequences.hmm),
        *(density.kde, density.kde_grid, reduction.pca, reduction.factors, reduction.ward),
        *(defaults.defaults, defaults.same_likelihood, sweep.sweep, sweep.wine),
        *(latency.first_fit, latency.many_fits, latency.one_row, paths.paths),
        *(families.families, estimators.estimators, online.online),
        *(memory.memory, growth.growth, scale.streaming),
    ]
    on_gpu = [gpu.gpu_gmm, gpu.gpu_kmeans, density.kde]
    suites = {suite.__name__: suite for suite in on_cpu + on_gpu}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(suites)}")
    parser.add_argument("--gpu", action="store_true", help="larger shapes, on JAX's GPU")
    options = parser.parse_args()
    if unknown := set(options.suites) - suites.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    if options.gpu and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU")
    if not options.gpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore")
    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__} on {device}, {platform.machine()}, {os.cpu_count()} cores\n")
    for suite in [suites[name] for name in options.suites] or (on_gpu if options.gpu else on_cpu):
        suite(options.gpu)


if __name__ == "__main__":
    main()
