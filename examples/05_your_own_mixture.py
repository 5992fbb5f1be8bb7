# %% [markdown]
# # Your own mixture in five lines, with standard errors
#
# Directions lie on a circle, where a Gaussian does not belong. The von Mises density does:
#
# $$p(x \mid \mu, \kappa) = \frac{\exp(\kappa \cos(x - \mu))}{2 \pi I_0(\kappa)}.$$
#
# Its M-step for $\kappa$ has no closed form, and none is needed. Given the log-density and the
# range of each parameter, jaxem takes Newton steps on
# $Q_k = \sum_n r_{nk} \log p(x_n \mid \mu_k, \kappa_k)$, and keeps only those that do not lower it.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import vonmises

import jaxem
from jaxem import plot

Path("figures").mkdir(exist_ok=True)


class VonMises(jaxem.Family):
    constraints = {"loc": jaxem.constraints.real(), "kappa": jaxem.constraints.positive()}

    def log_prob(self, params, x):  # one row, one component
        return vonmises.logpdf(x - params["loc"], params["kappa"]).sum()


truth = {"weights": [0.3, 0.7], "loc": [-1.0, 2.6], "kappa": [8.0, 3.0]}
rng = np.random.default_rng(1)
z = rng.choice(2, 800, p=truth["weights"])
angles = rng.vonmises(np.take(truth["loc"], z), np.take(truth["kappa"], z))

fit = jaxem.fit(jaxem.Mixture(VonMises(), 2), angles, n_init=16)
print(fit)

# %% [markdown]
# Near the maximum, $\hat\theta$ is about Gaussian with covariance $H^{-1}$, where
# $H = -\nabla^2 \log p(X \mid \hat\theta)$ is the observed information. JAX differentiates the
# same five lines to get $H$ exactly. The standard errors are the roots of the diagonal of $H^{-1}$.

# %%
errors = jaxem.standard_errors(fit, angles)
estimates = fit.params | {"loc": np.angle(np.exp(1j * fit.params["loc"]))}  # Into (-π, π].
order = estimates["loc"].ravel().argsort()  # A mixture's components come in no set order.

figure, axes = plt.subplot_mosaic(
    [["fit", name] for name in truth], figsize=(11, 4.8), width_ratios=[3, 2], layout="constrained"
)
plot.fit(fit, angles, names="direction (radians)", ax=axes["fit"])
axes["fit"].set(title="One component wraps around the circle", xlim=(-np.pi, np.pi))
for name, title in zip(truth, ["weight π", "direction μ", "concentration κ"], strict=True):
    ax = axes[name]
    for k, true in zip(order, truth[name], strict=True):
        value, error = estimates[name].ravel()[k], errors[name].ravel()[k]
        print(f"{name}[{k}] = {value:.3f} ± {error:.3f}, and is really {true}")
        ax.errorbar(value, k, xerr=1.96 * error, fmt="o", ms=4, capsize=4, color=plot.COLOURS[k])
        ax.plot(true, k - 0.35, "v", color="black", markersize=5)
    ax.set(xlabel=title, ylabel="component", yticks=[0, 1], ylim=(1.5, -0.7))
axes["weights"].set_title("95% intervals, under the true values (▼)")
figure.savefig("figures/05_von_mises.png")
print("Saved figures/05_*")
