# %% [markdown]
# # What goes wrong
#
# EM promises only that $\log p(X \mid \theta_{t+1}) \ge \log p(X \mid \theta_t)$. The top that it
# reaches may be a low one, there may be no top, and a mistake in the algebra voids the promise.

# %%
import warnings
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxem
from jaxem import plot

Path("figures").mkdir(exist_ok=True)
rng = np.random.default_rng(0)

# %% [markdown]
# ## A local optimum
#
# EM stops wherever the gradient of the likelihood is 0. Begin with two components in one group,
# and no small move takes either to where it is needed. Without `init`, `fit` races many starts.

# %%
x = rng.normal([[0, 0], [9, 0], [9, 5]], 0.8, size=(100, 3, 2)).reshape(-1, 2)
stuck = jaxem.fit(jaxem.GMM(3), x, init=[[-1, 0], [1, 0], [9, 2]])
best = jaxem.fit(jaxem.GMM(3), x)

figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained", sharey=True)
for ax, fit, title in zip(axes, [stuck, best], ["One bad start", "Restarts"], strict=True):
    plot.fit(fit, x, names=["x", "y"], ax=ax)
    ax.set_title(f"{title}: converged at log-likelihood {fit.log_likelihood:.0f}")
figure.savefig("figures/04_local_optimum.png")

# %% [markdown]
# ## A collapsing component
#
# A component that sits on one row gives it the density $\pi_k / \sqrt{2 \pi \sigma_k^2}$, which
# grows without limit as $\sigma_k \to 0$. The highest likelihood is then the worst fit. jaxem
# stops the variance at a floor, flags the fit, and never prefers it to a sound one. A prior
# removes the spike, since $\log p(\sigma)$ falls faster than the likelihood rises.

# %%
x = np.r_[rng.normal(0, 1, 40), 4.0]
start = {"weights": [0.8, 0.2], "mean": [0.0, 2.5], "covariance": [1.0, 2.0]}
with warnings.catch_warnings(record=True, action="always") as caught:
    collapsed = jaxem.fit(jaxem.GMM(2), x, init=start, algorithm="em")
print(caught[-1].message)
steadied = jaxem.fit(jaxem.GMM(2, prior=True), x, init=start, algorithm="em")

figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
plot.fit(collapsed, x, names="x", ax=axes[0]).set_title("A component collapses on one row")
plot.objective(collapsed, ax=axes[1]).set_title("The likelihood soars, until the floor stops it")
plot.fit(steadied, x, names="x", ax=axes[2]).set_title("With a prior, it keeps a width")
figure.savefig("figures/04_collapse.png")

# %% [markdown]
# ## A wrong M-step
#
# For exponential components, $\log p(x \mid \lambda) = \log \lambda - \lambda x$, and the M-step
# is $\lambda_k = \sum_n r_{nk} / \sum_n r_{nk} x_n$. Suppose that a slip makes it half as large
# again. From a poor start the likelihood still rises, for a while. jaxem checks every iteration,
# and at the first fall it works out which half-step broke the bound.


# %%
class Slip(jaxem.Family):
    constraints = {"rate": jaxem.constraints.positive()}

    def log_prob(self, params, x):
        return (jnp.log(params["rate"]) - params["rate"] * x).sum()

    def m_step(self, params, stats):
        return {"rate": 1.5 * stats.count / stats.total}


x, start = rng.exponential([1, 10], size=(300, 2)).ravel(), {"rate": [0.02, 0.01]}
right = jaxem.fit(jaxem.Mixture(jaxem.families.Exponential(), 2), x, init=start, algorithm="em")
try:
    jaxem.fit(jaxem.Mixture(Slip(), 2), x, init=start, algorithm="em")
except jaxem.MonotonicityError as error:
    print(error)
    ax = plot.objective({"right M-step": right, "wrong M-step": error.fit})
    fall = [error.iteration - 1, error.iteration], [error.before, error.after]
    ax.plot(*fall, "X--", color=plot.COLOURS[1], markevery=[1], markersize=10)
    ax.annotate(
        f"falls, and the check blames the {error.culprit}",
        (error.iteration, error.after),
        (12, -4),
        textcoords="offset points",
    )
    top, depth = right.log_likelihood, right.log_likelihood - error.fit.history[1]
    ax.set(xlim=(0, 16), ylim=(top - 1.3 * depth, top + 0.1 * depth))
    ax.set_title("A wrong M-step climbs at first, and is then caught")
    ax.figure.savefig("figures/04_wrong_m_step.png")
print("Saved figures/04_*")
