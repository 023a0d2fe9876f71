"""A run's probe health on one A4 page."""

import textwrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from usct_edge.runtime.models.mux.health import STATES
from usct_edge.runtime.models.mux.history import KINDS, PERSISTENT_SHARE, History

COLOURS = "#e6e6e6", "#f0c24b", "#d1622b", "#2b1a4a"  # Darker is worse, so the page is also readable in greyscale.


def page(history: History) -> Figure:
    """Return an A4 figure with the summary, and bar charts of each element's share of frames in each state."""
    settings = history.settings
    figure = Figure((8.27, 11.69))
    title = textwrap.shorten(f"Probe health: {_printable(settings.probe)}", 55) if settings.probe else "Probe health"
    figure.text(0.1, 0.96, title, size=16, weight="bold", va="top", parse_math=False)
    text = "\n".join(
        textwrap.fill(_printable(line), 98, subsequent_indent="    ", max_lines=2) for line in history.lines()
    )
    figure.text(0.1, 0.925, text, size=9, va="top", linespacing=1.35, parse_math=False)
    grid = figure.subplots(4, gridspec_kw={"left": 0.1, "right": 0.94, "top": 0.63, "bottom": 0.12, "hspace": 0.6})
    for axes, (kind, probe) in zip(grid, ((kind, probe) for probe in (0, 1) for kind in KINDS), strict=True):
        shares = 100 * history.shares[kind][:, probe]
        numbers = probe * shares.shape[1] + np.arange(shares.shape[1])
        bottom = np.zeros(shares.shape[1])
        for share, state, colour in reversed(list(zip(shares, STATES, COLOURS, strict=True))):
            axes.bar(numbers, share, 0.85 if len(numbers) < 64 else 1, bottom, color=colour, label=state)
            bottom = bottom + share
        axes.axhline(100 * PERSISTENT_SHARE, color="grey", linestyle=":", linewidth=1, label="persistent above")
        axes.set_title(
            f"{_printable(settings.geometry.probes[probe])} probe: {kind}", size=10, loc="left", parse_math=False
        )
        axes.set(xlim=(numbers[0] - 0.5, numbers[-1] + 0.5), ylim=(0, 100), ylabel="% of frames")
        axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    grid[-1].set_xlabel("element number")
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="center", bbox_to_anchor=(0.5, 0.665), ncols=5, frameon=False
    )
    limits = settings.limits
    figure.text(
        0.1,
        0.03,
        f"Weak is below {limits.weak_db:g} dB and dead below {limits.dead_db:g} dB of the best elements; "
        f"noisy is under {limits.noisy_db:g} dB above the noise.\n"
        f"Model {settings.model[:12]}. Research software, not a medical device.",
        size=8,
    )
    return figure


def _printable(name: str) -> str:
    """Replace each character that the font lacks with its escape code, so that probe names stay distinct."""
    font = get_font(findfont(FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in name)
