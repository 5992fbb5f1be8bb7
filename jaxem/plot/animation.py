"""A fit in motion."""

import base64
import dataclasses
import io
import os
import pathlib
import sys
from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from jaxem.analysis.stepping import Step
from jaxem.core.arguments import number, whole_number
from jaxem.plot import fits, style
from jaxem.plot.progress import first_steps
from jaxem.plot.scene import Column

_PAUSE_AT_END = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Animation:
    """A GIF. As a notebook cell's last value, it plays there.

    Attributes:
        gif: The file's contents.
        ax: The axes that it was drawn on, which keep the last frame.
    """

    gif: bytes
    ax: Axes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the GIF to a file."""
        if pathlib.Path(path).suffix.lower() != ".gif":
            raise ValueError(f"an animation is a GIF, so its name must end in .gif; got {path}")
        pathlib.Path(path).write_bytes(self.gif)

    def _repr_html_(self) -> str:
        source = f"data:image/gif;base64,{base64.b64encode(self.gif).decode()}"
        return f'<img src="{source}" alt="EM, one half-step at a time">'


def animate(
    steps: Iterable[Step],
    *,
    columns: Sequence[Column] | Column | None = None,
    names: Sequence[str] | None = None,
    fps: float = 2.0,
    max_frames: int = 40,
    ax: Axes | None = None,
) -> Animation:
    """Draw `plot.fit` after each half-step: E-steps recolour the points, M-steps move the curves.

    Args:
        steps: What `jaxem.steps` yields, or a list of them.
        columns: As for `plot.fit`.
        names: As for `plot.fit`.
        fps: Frames per second.
        max_frames: A longer fit shows its first half-steps, and then ever fewer up to the last.
        ax: Where to draw. It is cleared for each frame, which is a picture of its whole figure.
    """
    duration = 1000 / number("fps", fps, 0.1)
    max_frames = whole_number("max_frames", max_frames, 2)
    halves = _thinned(first_steps(steps, sys.maxsize // 4), max_frames)
    ax = style.axes(Figure((6.4, 4.4), layout="constrained").subplots() if ax is None else ax)
    figure = ax.figure.figure  # The whole figure, even from a subfigure.

    def draw(half: Step) -> Axes:
        ax.clear()
        fits.fit(half, columns=columns, names=names, ax=ax)
        ax.set_title(
            f"Iteration {half.iteration}, after the {half.kind}-step\n"
            f"objective {half.objective:.2f}, gap {max(half.gap, 0):.2f}"
        )
        return ax

    # Still axes show the motion. EM moves most at first, so the ends hold nearly all between them.
    views = np.array([draw(half).axis() for half in (*halves[:3], halves[-1])])
    view = np.where([True, False, True, False], views.min(axis=0), views.max(axis=0))
    frames, engine = [], figure.get_layout_engine()
    for half in halves:
        draw(half).axis(view)
        figure.savefig(png := io.BytesIO(), format="png", dpi=90, bbox_inches=figure.bbox_inches)
        figure.set_layout_engine("none")
        frames.append(Image.open(png).convert("RGB").quantize(dither=Image.Dither.NONE))
    figure.set_layout_engine(engine)
    durations = [duration] * (len(frames) - 1) + [_PAUSE_AT_END * duration]
    gif = io.BytesIO()
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return Animation(gif.getvalue(), ax)


def _thinned(halves: list[Step], n: int) -> list[Step]:
    """At most `n` of the steps: half of them in a row, and the rest at growing intervals."""
    if len(halves) <= n:
        return halves
    later = np.geomspace(len(halves) - 1, n // 2, n - n // 2).round().astype(int)
    return [halves[i] for i in np.union1d(np.arange(n // 2), later)]
