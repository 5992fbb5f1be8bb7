"""Choosing among 14 covariance families and K = 1..9, beside R's Mclust."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxem
from benchmarks.timing import in_new_process, ms, seconds, show
from jaxem.families.covariance import CODES

MCLUST = """
suppressMessages(library(mclust)); arguments <- commandArgs(TRUE)
x <- read.csv(arguments[1])[, seq_len(as.integer(arguments[2]))]
repeat_once <- function() system.time(fit <<- Mclust(x, verbose = FALSE))[["elapsed"]]
times <- replicate(as.integer(arguments[3]), repeat_once())
cat(times[1], min(times), -fit$bic)
"""


def compare(title, path, n_columns, repeats):
    print(
        f"126 models on {title}, float64 (ms; jaxem's cold is a whole process, Mclust's one call)"
    )
    cold, bic = in_new_process(__name__, path, n_columns, 1)
    warm = min(in_new_process(__name__, path, n_columns, 4)[1][1][1:])
    rows = {"jaxem": {"warm": ms(warm), "cold": ms(cold), "BIC": bic[0]}}
    command = ["Rscript", "-e", MCLUST, str(path), str(n_columns), str(repeats)]
    done = shutil.which("Rscript") and subprocess.run(command, capture_output=True, text=True)
    if done and done.returncode == 0:
        first, best, bic = map(float, done.stdout.split())
        rows["Mclust"] = {"warm": ms(best), "cold": ms(first), "BIC": bic}
    else:
        print("  Mclust: skipped, R or its mclust package is not installed")
    show(rows)


def sweep(gpu):
    compare("Old Faithful", Path(__file__).parents[1] / "examples/data/faithful.csv", 2, repeats=3)


def wine(gpu):
    path = Path(os.environ.get("JAXEM_DATA", ""), "wine_red.csv")
    if path.exists():
        compare("red wine", path, 11, repeats=1)
    else:
        print(
            "126 models on red wine: skipped, JAXEM_DATA does not name a folder with wine_red.csv"
        )


if __name__ == "__main__":
    x = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)[:, : int(sys.argv[2])]
    models = [jaxem.GMM(k, code) for code in CODES for k in range(1, 10)]
    runs = [
        seconds(lambda: jaxem.select(models, x, progress=False)) for _ in range(int(sys.argv[3]))
    ]
    print(json.dumps([runs[0][1].best.bic, [elapsed for elapsed, _ in runs]]))
