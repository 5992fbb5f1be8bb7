# %% [markdown]
# # From a histogram to a KDE to a Gaussian mixture
#
# Three estimates of one density, from $N$ lengths of Old Faithful's eruptions.
#
# A **histogram** counts the $n_k$ rows in each bin of width $h$: $p(x) = n_k / (N h)$. A **kernel
# density estimate** centres a smooth window on each row instead, so no edges have to be placed:
#
# $$p(x) = \frac1N \sum_n N(x \mid x_n, h^2).$$
#
# Either way, a small window shows noise and a large one blurs what is there. jaxem can learn the
# KDE's $h$ by EM, as the one under which each row is likeliest given all the others.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.signal import find_peaks

import jaxem
from jaxem import plot

# A notebook has no __file__. It starts in examples/, or else jaxem's own clone has the data.
folders = Path(globals().get("__file__", "")).parent, Path(jaxem.__file__).parents[1] / "examples"
DATA = next(folder / "data" for folder in folders if (folder / "data/faithful.csv").exists())
Path("figures").mkdir(exist_ok=True)

x = np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1)[:, 0]
name = "eruption (minutes)"
learned = jaxem.fit(jaxem.KDE(), x).params["bandwidth"].item()
by_rule = jaxem.bandwidth(x, "silverman")
print(f"EM's bandwidth is {learned:.3f}, and Silverman's rule of thumb gives {by_rule:.3f}")

figure, axes = plt.subplots(2, 3, figsize=(12, 6.4), layout="constrained", sharex=True)
windows = {"too small": (70, 0.02), "about right": (14, learned), "too large": (2, 0.9)}
for (top, bottom), (verdict, (n_bins, h)) in zip(axes.T, windows.items(), strict=True):
    plot.fit(jaxem.fit(jaxem.Histogram(n_bins), x), x, names=name, ax=top)
    top.set(title=f"Histogram, h = {np.ptp(x) / n_bins:.2f}: {verdict}", xlabel="")
    plot.fit(jaxem.fit(jaxem.KDE(h), x), x, names=name, ax=bottom)
    bottom.set_title(f"KDE, h = {h:.2f}: {verdict}")
figure.savefig("figures/01_windows.png")

# %% [markdown]
# A KDE is a mixture with a component on every row. A **Gaussian mixture** keeps only $K$, and
# learns where they go: $p(x) = \sum_k \pi_k N(x \mid \mu_k, \sigma_k^2)$.
#
# It is tempting to read $K$ off a KDE's peaks, but their number is whatever the window makes it.
# BIC, $-2 \log L + p \log N$ for $p$ parameters, needs no window. It also answers another
# question: how many Gaussians describe the density. One lopsided peak takes more than one.

# %%
grid, widths = np.linspace(0, 7, 1000), np.geomspace(0.03, 1.2, 40)
peaks = [len(find_peaks(jaxem.fit(jaxem.KDE(h), x).log_prob(grid))[0]) for h in widths]
choice = jaxem.select([jaxem.GMM(k) for k in range(1, 6)], x)
print(choice)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(15, 4.2), layout="constrained")
left.step(widths, peaks, where="mid", color=plot.COLOURS[0])
left.axvline(learned, color="grey", linestyle="--", label="EM's window")
left.set(xscale="log", xlabel="window h (minutes)", ylabel="peaks in the KDE")
left.set(title="The number of peaks depends on the window", yticks=range(0, max(peaks) + 1, 2))
left.legend(frameon=False)
plot.selection(choice, ax=middle).set_title("BIC needs no window")
plot.fit(choice.best, x, names=name, ax=right)
right.set_title("Its choice gives the lopsided peak two components")
figure.savefig("figures/01_peaks_and_bic.png")
print("Saved figures/01_*")
