"""A finite mixture: weights, a family and an assignment rule."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxem.core.batch import Batch
from jaxem.core.constraints import simplex
from jaxem.core.data import Dataset
from jaxem.core.family import Moments
from jaxem.core.fixed import count_fixed, spread_out
from jaxem.core.model import LatentVariableModel, Params
from jaxem.core.posteriors import Assignment, Categorical, PointMass
from jaxem.models.discrete import DiscreteModel, proportions


class Mixture(DiscreteModel):
    """p(x) = Σₖ πₖ p(x | θₖ).

    The parameters are one dictionary: "weights" (π), and the family's own, each with the component
    as its first axis.

    Args:
        family: The distribution of a component.
        n_components: K. A `Union` knows its own.
        temperature: T in q ∝ p(x, z)^(1/T). 1 is EM and 0 is hard EM.
        concentration: A symmetric Dirichlet prior on the weights; 1 is flat.
        fixed: Parameters to hold at given values, by name. NaN leaves an entry free.
        shared: The names of the parameters that have one value for all components.
        optimizer: An optax optimiser for an M-step with no closed form; by default, Newton steps.
        seeding: "varied", or only one of "k-means++", "random" and "hierarchical".
    """

    own_names = ("weights", "gate")

    # EM

    def log_weights(self, params: Params) -> Float[Array, " component"]:
        """log πₖ."""
        return jnp.log(params["weights"])

    def log_joint(self, params: Params, batch: Batch) -> Float[Array, "row component"]:
        """log p(x, z = k) = log πₖ + log p(x | θₖ)."""
        log_probs = self.family.log_probs(components(params), batch).T
        return (log_probs + self.log_weights(params).astype(log_probs.dtype)[:, None]).T

    def e_step(self, params: Params, batch: Batch) -> Assignment:
        """The responsibilities, by Bayes' rule at the model's temperature."""
        log_joint = self.log_joint(params, batch)
        return (
            PointMass.at_best(log_joint) if self.hard else Categorical(log_joint, self.temperature)
        )

    def statistics(self, params: Params, batch: Batch, q: Assignment) -> Moments:
        """Each component's count, and its family's statistics."""
        return self.family.gather(components(params), batch, q, self._fixed_in_family)

    def own_m_step(self, params: Params, stats: Moments) -> Params:
        """πₖ ∝ nₖ."""
        return {"weights": self._weights(params, stats.count + (self.concentration - 1))}

    def expected_log_joint(
        self, params: Params, batch: Batch, q: Assignment
    ) -> Float[Array, " row"]:
        """Σₖ q(z = k)·log p(x, z = k)."""
        return q.expect(self.log_joint(params, batch))

    def log_prior(self, params: Params) -> Any:
        """The Dirichlet on the weights and the family's own prior, up to a constant."""
        dirichlet = xlogy(self.concentration - 1, jnp.asarray(params["weights"])).sum()
        return dirichlet + self.family.log_priors(components(params))

    def _weights(self, params: Params, counts: Array) -> Array:
        return proportions(counts, self.fixed.get("weights"))

    # Starts

    def own_placeholder(self) -> Params:
        """Equal weights."""
        return {"weights": np.full(self.n_components, 1 / self.n_components)}

    def project(self, params: Params) -> Params:
        """θ with its fixed values set, and inside the family."""
        weights = self._weights(params, jnp.asarray(params["weights"]))
        own = self.family.tied(components(params))
        return {"weights": weights, **self.family.project(own, weights, self._fixed_in_family)}

    def widened(self, peers: Sequence[LatentVariableModel]) -> Self | None:
        """Unused components have weight 0, which only a prior or a fixed value would notice."""
        if self.fixed or self.scored_apart or self.family.has_prior or self.concentration != 1:
            return None
        if not (self.family.is_exact({}) and self.family.is_exchangeable):
            return None
        alike = [peer for peer in peers if isinstance(peer, type(self))]
        family = self.family.widened([peer.family for peer in alike])
        return self.replace(family=family, n_components=max(peer.n_components for peer in alike))

    # What the engine and the fit ask, mostly passed on to the family

    def validate_for_fit(self, data: Dataset) -> None:
        """Every component needs a row of its own."""
        k = self.n_components
        if (n := data.count_distinct(enough=k)) < k:
            raise ValueError(
                f"{k} components need at least {k} distinct rows, but the data has only {n}; "
                "ask for fewer"
            )
        super().validate_for_fit(data)

    def constraints_of(self, params: Params) -> Any:
        """The weights lie on the simplex."""
        return {"weights": simplex(), **self.family.constraints_of(components(params))}

    def specialised(self, params: Params, data: Dataset) -> Self | None:
        """A Gaussian in expanded form."""
        return self._expanded(Mixture, params, data)

    def rounding(self, params: Params, batch: Batch) -> Any:
        """The family's."""
        return self.family.rounding(components(params), params["weights"], batch)

    def log_prob(self, params: Params, batch: Batch) -> Float[Array, " row"]:
        """log Σₖ πₖ p(x | θₖ), whatever the temperature."""
        return Categorical(self.log_joint(params, batch)).log_evidence

    def n_params(self, params: Params) -> int:
        """K - 1 weights and the family's parameters, less those that are fixed."""
        n_held = count_fixed(simplex(), params["weights"], self.fixed.get("weights"))
        in_family = self.family.n_free(components(params), self._fixed_in_family)
        return self.n_components - 1 - n_held + in_family

    def flaws(self, params: Params, data: Dataset, rows: np.ndarray | None = None) -> list[str]:
        """Components that are empty, or that the family finds to have collapsed."""
        share = np.asarray(params["weights"]) * max(data.total_weight, len(data))
        rows = share if rows is None else rows[: len(share)]
        is_wanted = np.isnan(spread_out(self.fixed.get("weights", np.array(np.nan)), share.shape))
        found = self._flaws(params, data, rows, (share < 1e-3) & is_wanted)
        return [f"component {k} {how}" for k, how in found]

    def describe(self, params: Params) -> dict[str, np.ndarray]:
        """The weights, then the family's parameters in the order of its constraints."""
        return {"weights": params["weights"], **self.family.describe(components(params))}

    def sample(self, key: PRNGKeyArray, params: Params, n: int) -> Float[Array, "row column"]:
        """A component for each row, then a row from it."""
        first, second = jax.random.split(key)
        labels = jax.random.choice(first, self.n_components, (n,), p=params["weights"])
        return self.family.samples(second, components(params), labels)


def components(params: Params) -> Params:
    """The family's share of a mixture's parameters."""
    return {name: value for name, value in params.items() if name not in Mixture.own_names}
