# %% [markdown]
# # A walk through the wine data
#
# Run it as `python 09_wine.py winequality-red.csv`, with UCI's red wine quality file as published
# (Cortez, Cerdeira, Almeida, Matos and Reis, 2009). In a notebook, set `path` below. With no path
# it uses the smaller wine set that comes with scikit-learn, whose last column is the cultivar.

# %%
import sys
from itertools import combinations
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import pdist

import jaxem
from jaxem import plot

Path("figures").mkdir(exist_ok=True)

# In a notebook, sys.argv belongs to the kernel.
is_script = Path(sys.argv[0]).name == Path(globals().get("__file__", "")).name
path = sys.argv[1] if is_script and len(sys.argv) > 1 else None

if path:
    header, *lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    delimiter = ";" if ";" in header else ","
    names = [name.strip('"') for name in header.split(delimiter)]
    table = np.loadtxt(lines, delimiter=delimiter)
else:
    from sklearn.datasets import load_wine

    wine = load_wine()
    names = [*wine.feature_names, "cultivar"]
    # Its rows are sorted by cultivar, so a split would otherwise leave one out of training.
    table = np.random.default_rng(0).permutation(np.column_stack([wine.data, wine.target]))
x, grade = table[:, :-1], table[:, -1]

# %% [markdown]
# ## Counts and correlations
#
# The correlation of two columns is $r = \mathrm{cov}(a, b) / (\sigma_a \sigma_b)$. The matrix is
# symmetric with ones on its diagonal, so its lower triangle says everything.

# %%
grades, counts = np.unique(grade.astype(int), return_counts=True)
print(f"Wines by {names[-1]}:", dict(zip(grades.tolist(), counts.tolist(), strict=True)))
r = np.corrcoef(table.T)
pairs = sorted(combinations(range(x.shape[1]), 2), key=lambda pair: -abs(r[pair]))[:4]

figure, (left, right) = plt.subplots(
    1, 2, figsize=(14, 7.5), width_ratios=[1, 2], layout="constrained"
)
left.bar_label(left.bar(grades, counts, color=plot.COLOURS[0]))
left.set_xlabel(names[-1], parse_math=False)
left.set(title="How many of each", ylabel="wines", xticks=grades)
plot.correlations(table, names=names, ax=right).set_title("Which columns move together")
figure.savefig("figures/09_overview.png")

figure, axes = plt.subplots(1, 4, figsize=(14, 3.8), layout="constrained")
for ax, (i, j) in zip(axes, pairs, strict=True):
    print(f"Correlation of {names[i]} and {names[j]}: {r[i, j]:.3f}")
    ax.plot(table[:, i], table[:, j], ".", color=plot.COLOURS[0], alpha=0.4)
    ax.set_xlabel(names[i], parse_math=False)
    ax.set_ylabel(names[j], parse_math=False)
    ax.set_title(f"r = {r[i, j]:.3f}")
figure.suptitle("The four strongest pairs of measurements")
figure.savefig("figures/09_pairs.png")

# %% [markdown]
# ## The elbow, and scaling
#
# k-means minimises the inertia, $\sum_n \min_k \|x_n - \mu_k\|^2$. More clusters always lower it,
# so one looks for the bend after which they help little. But a distance adds up the columns in
# whatever units they have. Standardising, $z = (x - \mu) / \sigma$, gives each the same say.

# %%
versions = {"raw": x, "standardised": (x - x.mean(axis=0)) / x.std(axis=0)}
figure, axes = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
elbows = {}
for ax, (version, rows) in zip(axes[::2], versions.items(), strict=True):
    elbows[version] = jaxem.select([jaxem.KMeans(k) for k in range(1, 9)], rows, "elbow")
    print(f"Inertias, {version}:", *(f"{value:.2f}" for value in elbows[version].table["inertia"]))
    plot.elbow(elbows[version], ax=ax).set_title(f"The elbow, {version}")
shares = 100 * x.var(axis=0) / x.var(axis=0).sum()
axes[1].bar_label(axes[1].barh(range(len(shares)), shares, color=plot.COLOURS[1]), fmt=" %.1f")
axes[1].set_yticks(range(len(shares)), names[:-1], parse_math=False)
axes[1].set(title="Raw, one column is nearly everything", xlabel="% of the variance", xlim=(0, 115))
figure.savefig("figures/09_elbow.png")

# %% [markdown]
# ## Training and predicting
#
# Train on the first 1,000 of the 1,599 rows, and give each of the next 500 to its nearest centre.
# A smaller table is split in the same proportion. The scale comes from the training rows alone.

# %%
n_train, n_test = (round(len(x) * n / 1599) for n in (1000, 500))
scaled = (x - x[:n_train].mean(axis=0)) / x[:n_train].std(axis=0)
train, test = scaled[:n_train], scaled[n_train : n_train + n_test]
k = elbows["standardised"].best.model.n_clusters
kmeans = jaxem.fit(jaxem.KMeans(k), train)
print(f"Trained on {len(train)} rows, in clusters of", np.bincount(kmeans.predict(train)))
print(f"Predicted {len(test)} rows, in clusters of", np.bincount(kmeans.predict(test), minlength=k))

centres = kmeans.params["mean"] / np.ptp(train, axis=0)  # Show the pair that parts them best.
telling = max(combinations(range(x.shape[1]), 2), key=lambda pair: pdist(centres[:, pair]).min())
labels = [f"{name} (standardised)" for name in names[:-1]]
figure, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained", sharex=True, sharey=True)
for ax, rows, title in zip(axes, [train, test], ["Trained on", "Predicted for"], strict=True):
    plot.fit(kmeans, rows, columns=telling, names=labels, ax=ax)
    ax.set_title(f"{title} {len(rows):,} rows")
figure.suptitle("The same centres label new rows (two of the columns are shown)")
figure.savefig("figures/09_predict.png")

# %% [markdown]
# ## Two principal components
#
# PCA's axes are the eigenvectors of the covariance matrix, and two of them keep the share
# $(\lambda_1 + \lambda_2) / \sum_j \lambda_j$ of the variance.
#
# A popular tutorial says that two keep 99.8% of the red wines'. They keep 99.5% of the raw data,
# and it takes three to reach 99.8%. But neither figure says that wine has two dimensions.
# Variance has units. Total and free sulphur dioxide run to tens and hundreds where density moves in
# its third decimal, so the raw components are little more than those two columns. Record them in
# units a thousand times as large, and the answer changes. Standardised, two components keep 45.7%,
# and more than half of what was measured lies outside the picture. In scikit-learn's set it is
# proline that swamps the rest.

# %%
figure, axes = plt.subplots(1, 3, figsize=(15, 4.6), layout="constrained")
kept = {}
for ax, (version, rows) in zip(axes, versions.items(), strict=False):
    pca = jaxem.fit(jaxem.PCA(), rows)
    kept[version] = pca.params["explained_variance_ratio"][:2].sum()
    print(f"Two components keep {kept[version]:.1%} of the {version} variance")
    for i, axis in enumerate(pca.params["components"][:2]):
        print(f"  PC {i + 1} is {max(axis**2):.0%} {names[abs(axis).argmax()]}")
    plot.scree(pca, ax=ax).set_title(f"{version.capitalize()}: two keep {kept[version]:.1%}")

z = versions["standardised"]
scores = jaxem.fit(jaxem.PCA(2), z).transform(z)
again = jaxem.fit(jaxem.KMeans(k), scores)
plot.fit(again, scores, names=["PC 1", "PC 2"], ax=axes[2])
axes[2].set_title("k-means on the two standardised components")
figure.savefig("figures/09_pca.png")

# %% [markdown]
# ## Trees
#
# Agglomeration merges the two nearest groups until one is left. Complete linkage measures groups
# by their furthest rows, $\max d(a, b)$, and single linkage by their nearest, $\min d(a, b)$.
# Single linkage chains: one large group swallows the rest a few rows at a time. Both work from the
# bottom up; the divisive method is `jaxem.hierarchy.divide`.

# %%
figure, axes = plt.subplots(2, 1, figsize=(10, 8), layout="constrained")
for ax, linkage in zip(axes, ["complete", "single"], strict=True):
    tree = jaxem.hierarchy.agglomerate(z, linkage)
    sizes = ", ".join(map(str, sorted(np.bincount(tree.cut(k)), reverse=True)))
    print(title := f"{linkage.capitalize()} linkage gives groups of {sizes}")
    plot.dendrogram(tree, k, ax=ax).set_title(title)
figure.savefig("figures/09_trees.png")
print("Saved figures/09_*")
