# %% [markdown]
# # Slow EM and SQUAREM
#
# For 1,096 days, Hasselblad counted the death notices in a newspaper. Two Poisson components fit,
#
# $$p(x) = \sum_k \pi_k \frac{\lambda_k^x e^{-\lambda_k}}{x!},$$
#
# but they overlap so much that a count says little about its component. Near the optimum, one EM
# step $M$ shrinks the error by a factor $\rho$, the share of the information that is missing:
# $M(\theta) - \hat\theta \approx \rho \, (\theta - \hat\theta)$. Here $\rho \approx 0.996$.
#
# SQUAREM takes two steps, and extrapolates along them. With $r = M(\theta) - \theta$ and
# $v = M(M(\theta)) - 2 M(\theta) + \theta$, it jumps to
#
# $$\theta + 2 \alpha r + \alpha^2 v, \qquad \alpha = \|r\| / \|v\|,$$
#
# which is exactly $\hat\theta$ if the error shrinks by a constant factor. jaxem's later jumps use
# more steps than two. It keeps a jump only if the likelihood did not fall, so EM's promise stands.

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

deaths, days = np.loadtxt(DATA / "death_notices.csv", delimiter=",", skiprows=1).T
model = jaxem.Mixture(jaxem.families.Poisson(), 2)
start = {"weights": [0.3, 0.7], "rate": [1.0, 2.5]}
em, squarem = (
    jaxem.fit(model, deaths, weights=days, init=start, algorithm=algorithm, tol=1e-12)
    for algorithm in ("em", "squarem")
)
print(squarem)

# The likelihood is quadratic in the error, so its gains shrink by ρ² at each step.
gains = np.diff(em.history)
print(f"ρ = {np.sqrt(gains[1001] / gains[1000]):.4f}")
print(f"Passes over the data: {em.n_passes} for EM, and {squarem.n_passes} for SQUAREM")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
plot.fit(squarem, deaths, weights=days, names="death notices in a day", ax=left)
left.set_title("The components overlap")
fits = {f"EM: {em.n_passes} passes": em, f"SQUAREM: {squarem.n_passes} passes": squarem}
plot.objective(fits, remaining=True, ax=right).set_title("So EM crawls, and SQUAREM does not")
figure.savefig("figures/06_squarem.png")
print("Saved figures/06_*")
