"""Trees of clusters, built from the bottom up or from the top down."""

from jaxem.hierarchy.agglomerative import agglomerate
from jaxem.hierarchy.divisive import divide
from jaxem.hierarchy.tree import Tree

__all__ = ["Tree", "agglomerate", "divide"]
