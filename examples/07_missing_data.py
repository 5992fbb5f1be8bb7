# %% [markdown]
# # Missing data and imputation
#
# A missing cell is one more latent variable. Split a row into its observed part $x_o$ and its
# missing part $x_m$. Within a Gaussian component, $x_m$ given $x_o$ is Gaussian, with
#
# $$\hat x_m = \mu_m + \Sigma_{mo} \Sigma_{oo}^{-1} (x_o - \mu_o), \qquad
#   C = \Sigma_{mm} - \Sigma_{mo} \Sigma_{oo}^{-1} \Sigma_{om}.$$
#
# The E-step finds the responsibilities from $x_o$ alone. The M-step averages the completed rows,
# and adds $C$ to their scatter, so that filling cells does not shrink the variance. This is right
# if cells are *missing at random*: the chance of a gap may depend on what is seen, but not on the
# missing value itself.
#
# Here we hide the wait after most of Old Faithful's long eruptions, and after few short ones.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxem
from jaxem import plot

# A notebook has no __file__. It starts in examples/, or else jaxem's own clone has the data.
folders = Path(globals().get("__file__", "")).parent, Path(jaxem.__file__).parents[1] / "examples"
DATA = next(folder / "data" for folder in folders if (folder / "data/faithful.csv").exists())
Path("figures").mkdir(exist_ok=True)

truth = np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1)
is_hidden = np.random.default_rng(0).random(len(truth)) < np.where(truth[:, 0] > 3, 0.6, 0.1)
x = truth.copy()
x[is_hidden, 1] = np.nan

fit = jaxem.fit(jaxem.GMM(2), x)
print(fit)

# %% [markdown]
# `impute` gives each missing cell's mean, $\sum_k r_k \hat x_{mk}$, and its variance.

# %%
filled, variance = fit.impute(x, return_variance=True)
eruption, guess = filled[is_hidden].T
wait, sd = truth[is_hidden, 1], np.sqrt(variance[is_hidden, 1])
for name, value in {"the column's mean": np.nanmean(x[:, 1]), "EM": guess}.items():
    print(f"Filling by {name} is off by {np.sqrt(np.mean((value - wait) ** 2)):.1f} minutes (RMS)")
print(f"The 95% intervals hold {np.mean(abs(guess - wait) < 1.96 * sd):.0%} of the hidden waits")

figure, (left, right) = plt.subplots(
    1, 2, figsize=(12, 4.8), width_ratios=[3, 2], layout="constrained"
)
plot.fit(fit, x, names=["eruption (minutes)", "wait (minutes)"], ax=left)
left.plot(eruption, wait, "x", color="grey", markersize=4, label="hidden value")
left.plot(eruption, guess, "D", color="black", markersize=2.5, label="imputed value")
left.set_title("Each gap is filled from its own component's regression")
left.legend(frameon=False, loc="upper left")

means = {
    "all the data": truth[:, 1].mean(),
    "complete rows only": np.nanmean(x[:, 1]),
    "EM": fit.params["weights"] @ fit.params["mean"][:, 1],
}
right.axhline(means["all the data"], color="grey", linestyle="--")
right.plot(list(means), list(means.values()), "o", color="black", markersize=9)
for name, mean in means.items():
    right.annotate(f"{mean:.1f}", (name, mean), (0, 9), textcoords="offset points", ha="center")
right.set(xlabel="estimated from", ylabel="mean wait (minutes)", xmargin=0.2, ymargin=0.2)
right.set_title("Dropping rows biases the mean; EM does not")
figure.savefig("figures/07_imputation.png")
print("Saved figures/07_*")
