# %% [markdown]
# # k-means as the zero-temperature limit of a Gaussian mixture
#
# Take a mixture with equal weights, in which every component has the same variance $T$ in every
# direction. Its E-step and M-step are
#
# $$r_{nk} \propto \exp\left(-\frac{\|x_n - \mu_k\|^2}{2T}\right), \qquad
#   \mu_k = \frac{\sum_n r_{nk} x_n}{\sum_n r_{nk}}.$$
#
# $T$ acts as a temperature. As $T \to 0$ the nearest centre takes all of a row, and the two steps
# become Lloyd's algorithm. The objective, $T \sum_n \log \sum_k \exp(-\|x_n - \mu_k\|^2 / 2T)$,
# becomes minus half the inertia, $-\frac12 \sum_n \min_k \|x_n - \mu_k\|^2$.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxem
from jaxem import plot

Path("figures").mkdir(exist_ok=True)

rng = np.random.default_rng(0)
x = rng.normal([[0, 0], [3, 0], [1.5, 2.6]], 0.9, size=(150, 3, 2)).reshape(-1, 2)
kmeans = jaxem.fit(jaxem.KMeans(3), x)


def gmm_at(temperature):
    model = jaxem.GMM(3, "spherical", fixed={"weights": 1 / 3, "variance": temperature})
    return jaxem.fit(model, x, init={"mean": kmeans.params["mean"]})


figure, axes = plt.subplots(1, 4, figsize=(14, 4), layout="constrained", sharex=True, sharey=True)
for ax, temperature in zip(axes[:3], [1.8, 0.6, 0.1], strict=True):
    plot.fit(gmm_at(temperature), x, names=["x", "y"], ax=ax)
    ax.set_title(f"GMM with variance T = {temperature}")
plot.fit(kmeans, x, names=["x", "y"], ax=axes[3]).set_title("k-means: T = 0")
axes[0].set(xlim=(-3.5, 6.5), ylim=(-3.5, 6))
figure.suptitle("As the variance shrinks, blended colours harden into regions")
figure.savefig("figures/03_cooling.png")

# %% [markdown]
# The centres converge too. Above a critical temperature, the data's largest variance along any
# direction, they all merge at the mean.

# %%
temperatures = np.geomspace(0.003, 6, 30)
fits = [gmm_at(temperature) for temperature in temperatures]
distances = [np.linalg.norm(f.params["mean"] - kmeans.params["mean"], axis=1).max() for f in fits]
doubts = [1 - f.posterior(x).max(axis=1).mean() for f in fits]
critical = np.linalg.eigvalsh(np.cov(x.T, bias=True)).max()
print(f"At T = {temperatures[0]}, no centre is further than {distances[0]:.1g} from k-means' own.")
assert (fits[0].predict(x) == kmeans.predict(x)).all()

figure, ax = plt.subplots(layout="constrained")
ax.plot(temperatures, distances, "o-", c=plot.COLOURS[0], label="distance from k-means' centres")
ax.plot(temperatures, doubts, "s-", c=plot.COLOURS[1], label="a row's share in other components")
ax.axvline(critical, color="grey", linestyle="--", label="the centres merge")
ax.set(xscale="log", xlabel="temperature T", ylabel="difference from k-means")
ax.set_title("Both differences vanish as T falls")
ax.legend(frameon=False)
figure.savefig("figures/03_limit.png")
print("Saved figures/03_*")
