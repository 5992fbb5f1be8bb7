"""Chain inference against the enumeration of every path, and where scaling alone goes wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, logsumexp

from jaxem.core.precision import allow_float64
from jaxem.models.chain import Chain, Trellis, expect_moves, viterbi

LENGTHS = (5, 1, 2, 4)  # Two lanes of six rows.
IS_FIRST = np.isin(np.arange(12), np.cumsum((0, *LENGTHS)))


def logs(probs):
    with np.errstate(divide="ignore"):
        return np.log(probs)


def enumerated(potentials, transitions, temperature=1.0):
    """Every path of one sequence, its log weight, and its probability."""
    n, k = potentials.shape
    paths = np.array(list(itertools.product(range(k), repeat=n)))
    weights = potentials[np.arange(n), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(
        1
    )
    total = logsumexp(weights / temperature)
    return paths, weights, np.exp(weights / temperature - total), temperature * total


@jax.jit
def inferred(potentials, transitions, weights, temperature):
    trellis = Trellis(potentials, transitions, IS_FIRST, lanes=2)
    q = Chain(trellis, weights, temperature)
    return q, q.entropy(), expect_moves(q, transitions, IS_FIRST), q.mode(), viterbi(trellis)


def problem(kind):
    rng = np.random.default_rng(0)
    potentials, transitions = 2 * rng.normal(size=(12, 3)), rng.dirichlet(np.ones(3), 3)
    if kind != "dense":
        transitions = np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]])
        potentials[IS_FIRST, 1:] = -np.inf
    if kind == "lured":
        # State 2 fits row 1 far better but is out of reach. Row 2 then leaves state 0 far behind,
        # and only state 0 can explain row 3.
        potentials[1, 2] += 5000
        potentials[2, 1:] += 2000
        potentials[3, 1:] -= 3000
    return potentials, logs(transitions)


@pytest.mark.parametrize("temperature", [1.0, 0.4])
@pytest.mark.parametrize("kind", ["dense", "sparse", "lured"])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-10), (np.float32, 2e-3)])
def test_posteriors_match_enumeration(kind, temperature, dtype, atol):
    potentials, transitions = problem(kind)
    counts = np.array([2.0, 1.0, 0.5, 3.0])
    arrays = (potentials.astype(dtype), transitions, counts.repeat(LENGTHS).astype(dtype))
    with allow_float64():
        q, entropy, expected, mode, best = jax.device_get(inferred(*arrays, temperature))
    assert q.probs.dtype == q.log_evidence.dtype == dtype
    moves = np.zeros((3, 3))
    for rows, count in zip(np.split(np.arange(12), np.cumsum(LENGTHS)[:-1]), counts, strict=True):
        paths, weights, chances, total = enumerated(potentials[rows], transitions, temperature)
        np.testing.assert_allclose(q.probs[rows], np.eye(3)[paths].T.dot(chances).T, atol=atol)
        for t, row in enumerate(rows):
            early, _, own, so_far = enumerated(potentials[rows[: t + 1]], transitions, temperature)
            np.testing.assert_allclose(q.filtered[row], own @ np.eye(3)[early[:, -1]], atol=atol)
            assert q.log_evidence[rows[: t + 1]].sum() == pytest.approx(so_far, abs=atol)
        np.add.at(moves, (paths[:, :-1], paths[:, 1:]), count * chances[:, None])
        assert entropy[rows].sum() == pytest.approx(entr(chances).sum(), abs=atol)
        joint = q.expect(potentials)[rows].sum() + expected[rows].sum()
        assert joint + temperature * entropy[rows].sum() == pytest.approx(total, abs=atol)
        assert mode[rows].tolist() == best.labels[rows].tolist() == paths[weights.argmax()].tolist()
        assert best.log_evidence[rows].sum() == pytest.approx(weights.max(), abs=atol)
    np.testing.assert_allclose(q.moves, moves, atol=atol)


@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_an_impossible_row_spoils_no_other_sequence(kind):
    potentials, transitions = problem(kind)
    spoilt = potentials.copy()
    spoilt[1, : 3 if kind == "dense" else 2] = -np.inf
    with allow_float64():
        (q, *_, best), (clean, *_) = (
            jax.device_get(inferred(values, transitions, np.ones(12), 1.0))
            for values in (spoilt, potentials)
        )
    for evidence in (q.log_evidence, best.log_evidence):
        assert np.flatnonzero(~np.isfinite(evidence)).tolist() == [1]
    assert np.isfinite(q.probs).all()
    np.testing.assert_allclose(q.probs[5:], clean.probs[5:])


def test_the_gradient_of_the_evidence_is_the_posterior():
    def evidence(potentials, transitions):
        q = Chain(Trellis(potentials, transitions, IS_FIRST, lanes=2), jnp.ones(12))
        return q.log_evidence.sum(), q

    gradient = jax.jit(jax.grad(evidence, argnums=(0, 1), has_aux=True))
    for kind in ("dense", "lured"):
        with allow_float64():
            (by_potential, by_move), q = jax.device_get(gradient(*problem(kind)))
        np.testing.assert_allclose(by_potential, q.probs, atol=1e-10)
        np.testing.assert_allclose(by_move, q.moves, atol=1e-10)


def test_a_million_steps_in_float32():
    """If every row of A is the same, rows are independent, so the answer is a mixture's."""
    n, weights = 10**6, np.array([0.3, 0.7])
    potentials = (3 * np.random.default_rng(0).normal(size=(n, 2)) - 40).astype(np.float32)
    joint = potentials + np.log(weights)
    potentials[0] = joint[0]
    evidence = logsumexp(joint, axis=1)
    probs = np.exp(joint - evidence[:, None])

    @jax.jit
    def infer(potentials):
        trellis = Trellis(potentials, np.log([weights, weights]), jnp.arange(n) == 0)
        return Chain(trellis, jnp.ones(n))

    q = jax.device_get(infer(potentials))
    assert np.abs(q.probs - probs).max() < 1e-5
    assert q.log_evidence.sum(dtype=float) == pytest.approx(evidence.sum(), rel=1e-7)
    np.testing.assert_allclose(q.moves, probs[:-1].T @ probs[1:], rtol=1e-4)
