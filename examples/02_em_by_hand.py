# %% [markdown]
# # EM by hand on Old Faithful
#
# The wait between eruptions is short or long, so model it as a mixture of two Gaussians,
#
# $$p(x) = \sum_k \pi_k \, N(x \mid \mu_k, \sigma_k^2).$$
#
# If we knew which component $z_n$ made each wait, the fit would be two averages. EM alternates
# between guessing that and averaging.
#
# - **E-step.** $r_{nk} = p(z_n = k \mid x_n) \propto \pi_k \, N(x_n \mid \mu_k, \sigma_k^2)$.
# - **M-step.** With $n_k = \sum_n r_{nk}$: $\pi_k = n_k / N$, $\mu_k = \sum_n r_{nk} x_n / n_k$
#   and $\sigma_k^2 = \sum_n r_{nk} (x_n - \mu_k)^2 / n_k$.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import jaxem
from jaxem import plot

# A notebook has no __file__. It starts in examples/, or else jaxem's own clone has the data.
folders = Path(globals().get("__file__", "")).parent, Path(jaxem.__file__).parents[1] / "examples"
DATA = next(folder / "data" for folder in folders if (folder / "data/faithful.csv").exists())
Path("figures").mkdir(exist_ok=True)

both = np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1)
x, names = both[:, 1], ["eruption (minutes)", "wait (minutes)"]

weight, mean, sd = np.array([0.5, 0.5]), np.array([60.0, 75.0]), np.array([12.0, 12.0])
start = {"weights": weight, "mean": mean, "covariance": sd**2}
for _ in range(40):
    joint = weight * norm.pdf(x[:, None], mean, sd)
    r = joint / joint.sum(axis=1, keepdims=True)  # E-step
    n = r.sum(axis=0)
    weight, mean = n / len(x), x @ r / n  # M-step
    sd = np.sqrt((r * (x[:, None] - mean) ** 2).sum(axis=0) / n)

fit = jaxem.fit(jaxem.GMM(2), x, init=start)
print(f"By hand: weights {weight.round(3)}, means {mean.round(2)}, sds {sd.round(2)}\n{fit}")
assert np.allclose(fit.params["mean"][:, 0], mean, atol=0.01)

# %% [markdown]
# Each component has a mean $\mu$ (where it is), a width $\sigma$ and a weight $\pi$ (its area).

# %%
ax = plot.fit(fit, x, names=names[1])
for w, m, s in zip(weight, mean, sd, strict=True):
    peak, shoulder = w * norm.pdf([m, m + s], m, s)
    ax.vlines(m, shoulder, peak, color="black", linestyle=":")
    ax.annotate("", (m, shoulder), (m + s, shoulder), arrowprops={"arrowstyle": "<->"})
    ax.text(m, shoulder - 0.001, f"width\nσ = {s:.1f}", ha="center", va="top")
    ax.text(m, 0.001, f"weight (area)\nπ = {w:.2f}", ha="center", va="bottom")
    ax.annotate(
        f"mean μ = {m:.1f}",
        (m, peak),
        (m + 5, peak + 0.007),
        arrowprops={"arrowstyle": "->", "relpos": (0, 0.5)},
    )
ax.set_title("Two Gaussians, each with a mean, a width and a weight")
ax.figure.set_size_inches(8, 4.8)
ax.figure.savefig("figures/02_components.png")

# %% [markdown]
# ## Why the likelihood cannot fall
#
# For any distribution $q(Z)$, the log-likelihood splits into a bound and a gap:
#
# $$\log p(X \mid \theta) = \underbrace{E_q[\log p(X, Z \mid \theta)] + H(q)}_{F(q, \theta)}
#   + \mathrm{KL}(q \,\|\, p(Z \mid X, \theta)).$$
#
# The gap is never negative. The E-step sets $q$ to the posterior, which closes it. The M-step
# maximises $F$ over $\theta$, which opens a new one. So
#
# $$\log p(X \mid \theta) = F(q, \theta) \le F(q, \theta') \le \log p(X \mid \theta').$$
#
# `jaxem.steps` shows each half. To see the bound as a curve, hold all of $\theta$ but one mean.

# %%
steps = list(jaxem.steps(jaxem.GMM(2), x, init=start))
print(*steps[:5], sep="\n")

held = {"weights": [0.5, 0.5], "mean": [[np.nan], [80.0]], "covariance": 100.0}
one_mean = jaxem.steps(jaxem.GMM(2, fixed=held), x, init={"mean": [85.0, 80.0]})

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.8), layout="constrained")
plot.staircase(steps, ax=left).set_title("Neither half-step lowers the bound")
plot.bound(one_mean, "mean", 0, values=np.linspace(50, 90, 100), ax=right)
right.set(title="Each bound touches the likelihood from below", xlabel="first mean (minutes)")
figure.savefig("figures/02_bound.png")

# %% [markdown]
# The same in two columns, from a poor start. E-steps recolour the points, and M-steps move the
# ellipses.

# %%
poor = {"mean": [[2.0, 85.0], [4.5, 50.0]], "covariance": [np.diag([0.4, 100.0])] * 2}
animation = plot.animate(jaxem.steps(jaxem.GMM(2), both, init=poor, tol=1e-3), names=names)
animation.save("figures/02_em.gif")
print("Saved figures/02_*")
animation  # noqa: B018  (A notebook plays it.)
