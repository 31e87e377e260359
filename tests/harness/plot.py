"""A benchmark's samples as an SVG bar chart: a bar for each median, and a dot for each sample."""

import argparse
import statistics
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from lab.paths import build_dir

Panels = Mapping[str, Mapping[str, Sequence[float]]]

_LEFT, _BAR, _RIGHT, _ROW = 280, 400, 90, 22
_COLOURS = ("#56a0d7", "#e8a33d", "#6bb36b")


def add_plot_option(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--plot", type=Path, default=build_dir() / f"bench/{name}.svg",
                        metavar="FILE.svg", help=f"default: build-ARCH/bench/{name}.svg")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'


def save_plot(path: Path, title: str, panels: Panels, colours: int = 2) -> None:
    """Each panel has its own scale, from zero. Bars take the first `colours` colours in turn."""
    shapes, y = [_text(16, 26, title, 'font-size="16"')], 36
    for heading, bars in panels.items():
        y += _ROW
        shapes.append(_text(_LEFT, y, heading, 'font-weight="bold"'))
        scale = _BAR / (max(max(samples) for samples in bars.values()) or 1)
        for index, (label, samples) in enumerate(bars.items()):
            y += _ROW
            median = statistics.median(samples)
            shapes += [
                _text(_LEFT - 8, y, label, 'text-anchor="end"'),
                f'<rect x="{_LEFT}" y="{y - 13}" width="{median * scale:.1f}" height="17" '
                f'fill="{_COLOURS[index % colours]}"/>',
                *(f'<circle cx="{_LEFT + sample * scale:.1f}" cy="{y - 4}" r="2"/>'
                  for sample in samples),
                _text(_LEFT + max(samples) * scale + 8, y,
                      f"{median:,.0f}" if median >= 1000 else f"{median:.3g}")]
        y += _ROW // 2
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _BAR + _RIGHT}" height="{y + 8}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"]))
    print(f"\nThe plot is in {path}", flush=True)
