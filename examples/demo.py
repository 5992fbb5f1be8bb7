"""Fit a Gaussian mixture, k-means and a KDE to Old Faithful, and draw all three."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import jaxem

BLUE_AND_ORANGE = ListedColormap(["#0072B2", "#E69F00"])

data = np.loadtxt(Path(__file__).parent / "data/faithful.csv", delimiter=",", skiprows=1)
models = {
    "Gaussian mixture": jaxem.GMM(2),
    "k-means": jaxem.KMeans(2),
    "Kernel density estimate": jaxem.KDE(),
}
eruption, waiting = np.meshgrid(np.linspace(1.2, 5.6, 200), np.linspace(38, 102, 200))
grid = np.column_stack([eruption.ravel(), waiting.ravel()])

figure = Figure(figsize=(11, 3.6), layout="constrained")
for ax, (title, model) in zip(figure.subplots(1, 3, sharey=True), models.items(), strict=True):
    fit = jaxem.fit(model, data)
    print(fit, end="\n\n")
    if isinstance(model, jaxem.KDE):
        ax.scatter(*data.T, s=10, color="0.35")
    else:
        is_long = fit.predict(data) == fit.params["mean"][:, 0].argmax()
        ax.scatter(*data.T, s=10, c=is_long, cmap=BLUE_AND_ORANGE)
        ax.scatter(*fit.params["mean"].T, s=80, color="black", marker="+")
    if isinstance(model, jaxem.KMeans):
        height, levels = fit.predict(grid), [0.5]
    else:
        height = np.exp(fit.log_prob(grid))
        levels = height.max() * np.array([0.03, 0.15, 0.4, 0.75])
    ax.contour(eruption, waiting, height.reshape(200, 200), levels, colors="black", linewidths=0.7)
    ax.set(title=title, xlabel="Eruption (minutes)")
figure.axes[0].set_ylabel("Wait for the next (minutes)")

path = sys.argv[1] if len(sys.argv) > 1 else "faithful.png"
figure.savefig(path, dpi=110)
print(f"Saved {path}")
