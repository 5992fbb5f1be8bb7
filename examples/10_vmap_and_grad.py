# %% [markdown]
# # Many fits at once, and a gradient through a fit
#
# `jaxem.run` is EM as a pure function of the start, the data and the weights, so JAX can transform
# it. Write $\hat\theta(w)$ for the maximiser of $\sum_n w_n \log p(x_n \mid \theta)$.
#
# The bootstrap draws $w \sim \mathrm{Multinomial}(N, 1/N)$ many times, and looks at the spread of
# $\hat\theta(w)$. With `vmap`, all those fits are one program.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

import jaxem
from jaxem import plot

# A notebook has no __file__. It starts in examples/, or else jaxem's own clone has the data.
folders = Path(globals().get("__file__", "")).parent, Path(jaxem.__file__).parents[1] / "examples"
DATA = next(folder / "data" for folder in folders if (folder / "data/faithful.csv").exists())
Path("figures").mkdir(exist_ok=True)
jax.config.update("jax_enable_x64", True)  # Unlike `fit`, `run` follows JAX's own precision.

x = np.loadtxt(DATA / "faithful.csv", delimiter=",", skiprows=1)[:, 1]
model, n = jaxem.GMM(2), len(x)
fit = jaxem.fit(model, x, init=[55.0, 80.0])


def short_wait(weights):
    result = jaxem.run(model, fit.params, x, weights=weights, tol=1e-12, algorithm="em")
    return result.params["mean"][0, 0], result.converged


resamples = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), size=n).astype(float)
many_fits = jax.jit(jax.vmap(short_wait))
means, converged = many_fits(resamples)
assert converged.all()

# %% [markdown]
# At the optimum, one EM step changes nothing: $\hat\theta = M(\hat\theta, w)$. Differentiate that,
# and
#
# $$\frac{\partial \hat\theta}{\partial w} =
#   \left(I - \frac{\partial M}{\partial \theta}\right)^{-1} \frac{\partial M}{\partial w},$$
#
# so `grad` needs no record of the iterations. $\partial \hat\theta / \partial w_n$ is row $n$'s
# influence. Dropping the row moves the estimate by about minus that, and the root of the summed
# squares is a standard error: the bootstrap's, from one fit.

# %%
influence, _ = jax.jit(jax.grad(short_wait, has_aux=True))(np.ones(n))
estimate, error = fit.params["mean"][0, 0], np.sqrt((influence**2).sum())
by_dropping = estimate - many_fits(1 - np.eye(n))[0]
print(f"Mean short wait: {estimate:.2f} minutes")
print(f"Standard error: {means.std():.3f} by the bootstrap, {error:.3f} by the gradient")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
grid = estimate + error * np.linspace(-4, 4, 200)
left.hist(means, 16, density=True, color=plot.COLOURS[4], label=f"{n} fits, by vmap")
left.plot(grid, norm.pdf(grid, estimate, error), color="black", label="one fit, by grad")
left.set(xlabel="mean short wait (minutes)", ylabel="density")
left.set_title("The bootstrap and the gradient agree")
right.axhline(0, color="0.8", linewidth=1)
right.plot(x, by_dropping, "o", color=plot.COLOURS[4], label="refitting without the row")
right.plot(np.sort(x), influence[x.argsort()], color="black", label="gradient by its weight")
right.set(xlabel="the row's wait (minutes)", ylabel="its pull on the mean short wait (minutes)")
right.set_title("Rows between the components pull hardest")
for ax in (left, right):
    ax.margins(y=0.2)
    ax.legend(frameon=False, loc="upper right")
figure.savefig("figures/10_influence.png")
print("Saved figures/10_*")
