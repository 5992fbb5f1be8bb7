"""Saved and pickled fits: identical afterwards, readable for good, and free of code."""

import copy
import dataclasses
import inspect
import json
import pickle
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fixtures.write import CASES, FOLDER, GROUP, REAL, outputs

import jaxem
from jaxem import families
from jaxem.core import archive
from jaxem.core.encoding import walk
from jaxem.core.names import categories_of
from jaxem.fitting import saving
from jaxem.fitting.fit import prepare
from jaxem.storage import migrations
from jaxem.storage.table import BUILT_IN

FILES = sorted(FOLDER.glob("v*/*.jaxem"))
NEWEST = FOLDER / f"v{saving.VERSION}"
X = REAL[["a"]].to_numpy() - 10
every_file = pytest.mark.parametrize("path", FILES, ids=lambda p: f"{p.parent.name}-{p.stem}")


def contents(fit):
    return archive.fingerprint((fit._saved() | {"dtype": str(fit.dtype)}, fit.categories))


def attributes(model):
    objects = (node for node in walk(archive.description(model)) if "attributes" in node)
    return {(node["class"], name) for node in objects for name in ("", *node["attributes"])}


def edited(source, target, change):
    found = archive.read(source, "fit", 1)
    change(found.content["fields"], found.arrays)
    archive.write(target, "fit", 1, found.content, found.arrays)
    return target


# Built-in models


def test_every_exported_model_and_family_is_in_the_table_and_in_a_fixture():
    public = [getattr(m, name) for m in (jaxem, families) for name in m.__all__]
    bases = (jaxem.LatentVariableModel, jaxem.Family)
    kinds = [k for k in public if inspect.isclass(k) and issubclass(k, bases)]
    kinds = [kind for kind in kinds if not inspect.isabstract(kind)]
    assert [kind for kind in kinds if BUILT_IN.get(kind.__name__) is not kind] == []
    assert all(BUILT_IN[kind.__name__] is kind for kind in BUILT_IN.values())
    saved = {name for path in FILES for name, _ in attributes(jaxem.load(path).model)}
    assert {kind.__name__ for kind in kinds} - saved == set()
    assert {path.stem for path in NEWEST.glob("*.jaxem")} == set(CASES)
    assert set(migrations.MIGRATIONS) == set(range(1, saving.VERSION))


@every_file
def test_old_files_have_the_attributes_that_models_have_now(path):
    """If this fails, raise `saving.VERSION`, add a migration, and run fixtures/write.py."""
    model, data, options = CASES[path.stem]
    with jax.enable_x64(True):
        fresh = model.adapt(prepare([model], data, weights=options.get("weights")).summary)
    assert attributes(jaxem.load(path).model) == attributes(fresh)
    assert contents(jaxem.load(path, model)) == contents(jaxem.load(path))


@pytest.mark.slow
@every_file
def test_old_files_predict_what_they_did(path):
    expected, fit = json.loads(path.with_suffix(".json").read_text()), jaxem.load(path)
    slack = 1e-4 if fit.dtype == np.float32 else 1e-9
    for name, found in outputs(fit, expected["rows"]).items():
        np.testing.assert_allclose(found, expected["outputs"][name], slack, slack, err_msg=name)


@every_file
def test_saving_pickling_and_copying_change_nothing(path, tmp_path):
    fit = jaxem.load(path)
    fit.save(tmp_path / "again")
    for same in (jaxem.load(tmp_path / "again"), pickle.loads(pickle.dumps(fit)), copy.copy(fit)):
        assert contents(same) == contents(fit) and same.status is fit.status
        assert jax.tree.structure(same.model) == jax.tree.structure(fit.model)
        assert categories_of(same.model.fitted_names) == fit.categories


@pytest.mark.slow
def test_results_are_identical_in_a_new_process(tmp_path):
    fit = jaxem.fit(jaxem.GMM(2), X, init=GROUP)
    fit.save(tmp_path / "fit")
    (tmp_path / "pickle").write_bytes(pickle.dumps(fit))
    script = f"""
import jaxem, pickle, pathlib
for fit in jaxem.load("fit"), pickle.loads(pathlib.Path("pickle").read_bytes()):
    x = {X.tolist()}
    print(fit.log_prob(x).tolist(), fit.predict(x).tolist(), fit.history.tolist(), fit)
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    parts = (fit.log_prob(X).tolist(), fit.predict(X).tolist(), fit.history.tolist(), fit)
    assert found == 2 * (" ".join(map(str, parts)) + "\n")
    assert jax.tree.structure(jaxem.load(tmp_path / "fit").model) == jax.tree.structure(fit.model)


def test_a_density_is_saved_as_a_density(tmp_path):
    density = jaxem.load(NEWEST / "gmm.jaxem").marginal(["c", "a"])
    density.save(tmp_path / "file")
    loaded = jaxem.load(tmp_path / "file")
    assert type(loaded) is jaxem.Density and loaded.names == ("c", "a")
    assert contents(loaded) == contents(density)


def test_a_lazy_fit_stays_lazy_only_if_it_holds_its_rows_anyway(tmp_path):
    lazy = jaxem.load(NEWEST / "kde_lazy.jaxem")
    assert not any(fit._is_scored for fit in (lazy, pickle.loads(pickle.dumps(lazy))))
    held = {"weights": [1.0], "mean": [[0.0]], "variance": [[1.0]]}
    fit = jaxem.fit(jaxem.GMM(1, "diag", fixed=held), X)
    assert not fit._is_scored
    dumped = pickle.dumps(fit)
    fit.save(tmp_path / "file")
    assert X[7].tobytes() not in dumped + (tmp_path / "file").read_bytes()
    expected = -0.5 * (X**2 + np.log(2 * np.pi)).sum()
    for same in (pickle.loads(dumped), jaxem.load(tmp_path / "file")):
        assert same.log_likelihood == pytest.approx(expected)


def test_an_optimiser_is_left_out(tmp_path):
    model = jaxem.Mixture(families.Gamma(), 1, optimizer=optax.adam(0.1))
    params = {"weights": np.ones(1), "shape": np.ones((1, 1)), "rate": np.ones((1, 1))}
    density = jaxem.Density(model, params, None, np.dtype(float), np.zeros(1))
    density.save(path := tmp_path / "file")
    for same in (jaxem.load(path), jaxem.load(path, model), pickle.loads(pickle.dumps(density))):
        assert same.model.family.optimizer is None
    assert density.model.family.optimizer is not None


def test_a_migration_brings_an_old_file_up_to_date(monkeypatch):
    def rename(found):
        for own in migrations.attributes_in(found, "Mixture"):
            own["starts_by"] = own.pop("seeding")

    monkeypatch.setattr(saving, "VERSION", 2)
    monkeypatch.setitem(migrations.MIGRATIONS, 1, rename)
    assert jaxem.load(FOLDER / "v1" / "gmm.jaxem").model.starts_by == "varied"


EDITS = {
    "newer jaxem.*'subprocess.Popen'": lambda f, _: f["model"].update(
        {"class": "subprocess.Popen"}
    ),
    "pass the same model": lambda f, _: f.update(model={"own": "this.s", "attributes": {}}),
    "not jaxem's, .'this'": lambda f, _: f["model"]["attributes"].update(m={"given": "this"}),
    "newer jaxem.*'colour'": lambda f, _: f.update(colour=1),
    "corrupt.*lacks 'params/mean'": lambda _, arrays: arrays.pop("params/mean"),
    "corrupt.*not as declared": lambda _, arrays: arrays.update({"params/mean": np.zeros(3)}),
    "corrupt.*unknown form": lambda f, _: f.update(params={"pickle": "cos"}),
    "corrupt.*LatentVariableModel": lambda f, _: f.update(model=1),
    "corrupt.*1 names for 4": lambda f, _: f.update(names=["a"]),
    "corrupt.*n_iter": lambda f, _: f.pop("n_iter"),
    "corrupt.*lacks 'O'": lambda f, _: f.update(dtype="O"),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_file_that_makes_no_sense_is_refused_and_imports_nothing(message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jaxem.load(edited(FOLDER / "v1" / "gmm.jaxem", tmp_path / "file", EDITS[message]))
    assert "this" not in sys.modules


# Users' models


def laplace(power=1):
    class Laplace(jaxem.Family):
        constraints = {"loc": jaxem.constraints.real()}

        def __init__(self, scale=1.0, link=jnp.abs, kind="plain"):
            self.scale, self.link, self.kind = scale, link, kind
            self.unit = 1.0

        def adapt(self, summary, n_components):
            return self.replace(unit=summary.spread, n_seen=int(summary.weight))

        def log_prob(self, params, x):
            return -(self.link((x - params["loc"]) / self.scale / self.unit) ** power).sum()

    return Laplace


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    model = jaxem.Mixture(laplace()(), 2)
    params = {"weights": np.array([0.3, 0.7]), "loc": np.array([[0.0], [3.0]])}
    model = model.adapt(prepare([model], X).summary)
    density = jaxem.Density(model, params, None, np.dtype(float), np.zeros(1))
    density.save(path := tmp_path_factory.mktemp("own") / "file")
    return density, path


def test_a_users_family_gets_back_what_it_learned_from_the_data(own):
    density, path = own
    for model in (jaxem.Mixture(laplace()(), 2), density.model):
        loaded = jaxem.load(path, model=model)
        np.testing.assert_array_equal(loaded.log_prob(X), density.log_prob(X))
        assert loaded.model.family.n_seen == len(X)
    with pytest.raises(ValueError, match=r"'Laplace', 'abs.*model="):
        jaxem.load(path)


MISMATCHES = {
    "model.n_components is 2 in the file, but 3": jaxem.Mixture(laplace()(), 3),
    "model.family.scale is 1.0 in the file, but 2.0": jaxem.Mixture(laplace()(2.0), 2),
    "model.family.kind is 'plain'": jaxem.Mixture(laplace()(kind="other"), 2),
    "model.family.link is 'abs": jaxem.Mixture(laplace()(link=jnp.square), 2),
    "model.family is 'Laplace'": jaxem.Mixture(families.Poisson(), 2),
    "its code gives a test row": jaxem.Mixture(laplace(power=2)(), 2),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_another_model_is_refused(own, message):
    with pytest.raises(ValueError, match=f"model= is not the model in .*{message}"):
        jaxem.load(own[1], model=MISMATCHES[message])


@pytest.mark.parametrize("model", [jaxem.GMM(2), jaxem.GMM(2, "diag", prior=True), jaxem.KMeans(2)])
def test_another_built_in_model_is_refused(model):
    with pytest.raises(ValueError, match="model= is not the model"):
        jaxem.load(NEWEST / "gmm.jaxem", model)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    variance: jax.Array


class Theta(NamedTuple):
    means: list
    noise: dict


class Normal(jaxem.LatentVariableModel):
    """One Gaussian, with θ in the user's own containers."""

    def init(self, key, batch):
        return Theta([jnp.zeros(())], {0: Noise(jnp.ones(()))})

    def e_step(self, params, batch):
        return jaxem.Categorical(self.expected_log_joint(params, batch, None)[:, None])

    def statistics(self, params, batch, q):
        return jnp.stack([batch.weights @ batch.x[:, 0] ** i for i in range(3)])

    def m_step(self, params, stats):
        mean = stats[1] / stats[0]
        return Theta([mean], {0: Noise(stats[2] / stats[0] - mean**2)})

    def expected_log_joint(self, params, batch, q):
        sd = jnp.sqrt(params.noise[0].variance)
        return jax.scipy.stats.norm.logpdf(batch.x[:, 0], params.means[0], sd)


def test_a_users_model_keeps_its_own_containers(tmp_path):
    fit = jaxem.fit(Normal(), X, n_init=1)
    fit.save(path := tmp_path / "file")
    loaded = jaxem.load(path, Normal())
    assert jax.tree.structure(loaded.params) == jax.tree.structure(fit.params)
    np.testing.assert_array_equal(loaded.log_prob(X), fit.log_prob(X))
    assert str(loaded) == str(fit) == str(pickle.loads(pickle.dumps(fit)))
    with pytest.raises(TypeError, match=r"params\.f is a .*, which cannot be saved"):
        dataclasses.replace(fit, params={"f": len}).save(path)
    assert jaxem.load(path, Normal()).bic == fit.bic


@pytest.mark.slow
def test_a_numpyro_family_needs_its_model(tmp_path):
    dist = pytest.importorskip("numpyro.distributions")

    def model(kind=dist.StudentT, df=4.0):
        return jaxem.Mixture(families.from_numpyro(kind, df=df), 1)

    params = {"weights": np.ones(1), "loc": np.ones((1, 1)), "scale": np.ones((1, 1))}
    density = jaxem.Density(model(), params, None, np.dtype(float), np.zeros(1))
    density.save(path := tmp_path / "file")
    for same in (jaxem.load(path, model()), pickle.loads(pickle.dumps(density))):
        np.testing.assert_array_equal(same.log_prob(X), density.log_prob(X))
    for other in (None, model(df=5.0)):
        with pytest.raises(ValueError, match="model="):
            jaxem.load(path, other)
