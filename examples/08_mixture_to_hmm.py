# %% [markdown]
# # From a mixture to a hidden Markov model
#
# A mixture draws each row's component afresh, $p(z_t = k) = \pi_k$. A hidden Markov model lets it
# depend on the one before, and changes nothing else:
#
# $$p(x, z) = \pi_{z_1} \prod_{t > 1} A_{z_{t-1} z_t} \prod_t p(x_t \mid \theta_{z_t}).$$
#
# The E-step now needs the whole series. It runs forward and then backward,
#
# $$\alpha_t(k) = p(x_t \mid \theta_k) \sum_j \alpha_{t-1}(j) A_{jk}, \qquad
#   \beta_t(j) = \sum_k A_{jk} \, p(x_{t+1} \mid \theta_k) \, \beta_{t+1}(k),$$
#
# and the responsibilities are $r_{tk} \propto \alpha_t(k) \beta_t(k)$. The M-step for $\theta_k$ is
# the mixture's own, and $A_{jk}$ is in proportion to the expected number of moves from $j$ to $k$.
#
# Our series counts events in calm and busy spells, which last 20 steps on average.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxem
from jaxem import plot

Path("figures").mkdir(exist_ok=True)

rng = np.random.default_rng(1)
is_busy = np.cumsum(rng.random(300) < 0.05) % 2
counts = rng.poisson(np.where(is_busy, 9, 5))

family, start = jaxem.families.Poisson(), {"rate": [4.0, 10.0]}
mixture = jaxem.fit(jaxem.Mixture(family, 2), counts, init=start)
hmm = jaxem.fit(jaxem.HMM(family, 2), counts, init=start)
print(mixture, hmm, sep="\n\n")

# %% [markdown]
# The two agree about the histogram. But a count of 7 could come from either state, and only the
# HMM can ask the neighbours. Its `predict` is the Viterbi path, $\arg\max_z p(x, z)$.

# %%
figure, axes = plt.subplots(2, 2, figsize=(14, 7), width_ratios=[1, 2.4], layout="constrained")
for (left, right), name, fit in zip(axes, ["Mixture", "HMM"], [mixture, hmm], strict=True):
    plot.fit(fit, counts, names="events", ax=left).set_title(f"{name}: BIC {fit.bic:.0f}")
    plot.states(fit, counts, names="events", ax=right)
    busy = np.flatnonzero(is_busy)
    right.plot(busy, np.full(len(busy), -2), "s", color="black", markersize=3)
    right.set_ylim(bottom=-3)
    right.set_yticks([-2, 5, 10, 15], ["truly busy", "5", "10", "15"])
    is_right = fit.predict(counts) == is_busy
    print(title := f"{name}: {is_right.mean():.0%} of the steps are in their true state")
    right.set_title(title)
figure.savefig("figures/08_states.png")
print("Saved figures/08_*")
