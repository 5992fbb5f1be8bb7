"""Pictures of fits, and of EM at work. They need matplotlib: `pip install 'jaxem[plot]'`.

Each function draws on the axes `ax`, or on those of a new figure, and returns them.
"""

# ruff: noqa: E402
from jaxem.core.extras import require

require("matplotlib", "plot")

from jaxem.plot.animation import Animation, animate
from jaxem.plot.choice import elbow, scree, selection
from jaxem.plot.fits import fit, pairs
from jaxem.plot.heatmap import correlations
from jaxem.plot.progress import bound, objective, staircase
from jaxem.plot.series import states
from jaxem.plot.style import COLOURS
from jaxem.plot.tree import dendrogram

__all__ = [
    "COLOURS",
    "Animation",
    "animate",
    "bound",
    "correlations",
    "dendrogram",
    "elbow",
    "fit",
    "objective",
    "pairs",
    "scree",
    "selection",
    "staircase",
    "states",
]
