"""Fit a Gaussian mixture, k-means and a KDE to Old Faithful, and draw all three."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxem
from jaxem import plot

data = np.loadtxt(Path(__file__).parent / "data/faithful.csv", delimiter=",", skiprows=1)
models = {
    "Gaussian mixture": jaxem.GMM(2),
    "k-means": jaxem.KMeans(2),
    "Kernel density estimate": jaxem.KDE(),
}

figure = Figure(figsize=(11, 3.6), layout="constrained")
axes = figure.subplots(1, 3, sharex=True, sharey=True)
for ax, (title, model) in zip(axes, models.items(), strict=True):
    fit = jaxem.fit(model, data, seed=2)
    print(fit, end="\n\n")
    plot.fit(fit, data, names=["Eruption (minutes)", "Wait for the next (minutes)"], ax=ax)
    ax.set_title(title)
    ax.label_outer()

path = sys.argv[1] if len(sys.argv) > 1 else "faithful.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
