"""The look that all pictures share. matplotlib is imported only when one is drawn."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offloadctl.analysis.files import check_destination, write_whole
from offloadctl.errors import OffloadError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# From Okabe and Ito's palette, whose colours stay apart for the colour-blind.
TIER_COLOURS = {"gpu": "#009E73", "cpu": "#0072B2", "nvme": "#E69F00"}
TIER_NAMES = {"gpu": "GPU", "cpu": "RAM", "nvme": "NVMe"}
ALERT_COLOUR = "#D55E00"
MUTED_COLOUR = "#8A9199"
INK_COLOUR = "#24292F"

SUFFIXES = (".png", ".svg", ".pdf")
# A README shows about 830 pixels, so at this width 11-point text is as large as the page's own.
WIDTH_INCHES = 9.0

_STYLE: dict[Any, Any] = {
    "figure.constrained_layout.use": True,
    "savefig.dpi": 160,
    "font.size": 11,
    "text.color": INK_COLOUR,
    "text.parse_math": False,  # A $ in a file's or model's name stays a $.
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": INK_COLOUR,
    "axes.edgecolor": MUTED_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E8EB",
    "xtick.labelsize": 10,
    "ytick.labelsize": 10,
    "legend.frameon": False,
    "legend.fontsize": 10,
}


def check_picture_path(path: Path) -> None:
    """Call this before long work, so that a typo does not cost its result."""
    if path.suffix.lower() not in SUFFIXES:
        raise OffloadError(f"cannot write {path}: end a picture's name with {', '.join(SUFFIXES)}")
    check_destination(path)


@contextmanager
def picture(path: Path, height_inches: float = 5.0) -> Iterator["Figure"]:
    """A figure to draw on. When the block ends without an error, it is saved as the suffix says."""
    check_picture_path(path)
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(WIDTH_INCHES, height_inches))
        yield figure
        drawn = io.BytesIO()
        figure.savefig(drawn, format=path.suffix[1:].lower())
    write_whole(path, drawn.getvalue())
