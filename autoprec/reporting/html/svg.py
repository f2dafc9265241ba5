"""A chart's frame and marks, as inline SVG. The style sheet gives them their colours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from autoprec.reporting.html.scales import Scale

Point = tuple[float, float]
# Widths at which text comes out the same size in a half-width card and a full one.
NARROW, WIDE = 480, 1000


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    plots: list["Plot"]
    legend: list[tuple[str, str]] = field(default_factory=list)
    """Each entry's classes in the style sheet, and its words."""
    wide: bool = False


@dataclass
class Plot:
    """Positions are in pixels; `across` and `up` convert values to them."""

    label: str
    x: Scale
    y: Scale
    width: int = NARROW
    height: int = 250
    left: int = 58
    top: int = 16
    margin: int = 18
    """On the right."""

    def __post_init__(self) -> None:
        self.right, self.bottom = self.width - self.margin, self.height - 38
        box = f"0 0 {self.width} {self.height}"
        self._root = Element("svg", {"viewBox": box, "role": "img", "aria-label": self.label})

    @property
    def svg(self) -> str:
        return tostring(self._root, "unicode")

    def across(self, value: float) -> float:
        return self.left + self.x.share(value) * (self.right - self.left)

    def up(self, value: float) -> float:
        return self.bottom - self.y.share(value) * (self.bottom - self.top)

    def axes(self, x_title: str) -> None:
        rows = [f"M{self.left} {self.up(value):.0f}H{self.right}" for value, _ in self.y.ticks]
        columns = [f"M{self.across(x):.0f} {self.top}V{self.bottom}" for x, _ in self.x.ticks]
        self.path("".join(rows + columns), "grid")
        self.path(f"M{self.left} {self.bottom}H{self.right}", "axis")
        for value, label in self.y.ticks:
            self.text(self.left - 7, self.up(value) + 4, label, "end")
        for value, label in self.x.ticks:
            self.text(self.across(value), self.bottom + 16, label, "middle")
        self.text((self.left + self.right) / 2, self.height - 4, x_title, "middle")

    def curve(self, points: Sequence[Point], style: str, *, dots: bool = False) -> None:
        """The line breaks at a value that is not finite, and a cross at the top marks it."""
        for finite, group in groupby(points, lambda point: math.isfinite(point[1])):
            stretch = list(group)
            if not finite:
                self.cross(self.across(stretch[0][0]), self.top, "bad", "not finite")
                continue
            places = [(self.across(x), self.up(y)) for x, y in _thinned(stretch)]
            self.path("M" + " ".join(f"{x:.1f} {y:.1f}" for x, y in places), f"line {style}")
            for x, y in places if dots or len(places) == 1 else ():
                self.dot(x, y, 2.5, f"dot {style}")

    def path(self, outline: str, style: str, tip: str = "", *, width: str = "") -> None:
        element = self._add("path", style, tip, d=outline)
        if width:
            element.set("stroke-width", width)

    def dot(self, x: float, y: float, radius: float, style: str, tip: str = "") -> None:
        self._add("circle", style, tip, cx=f"{x:.1f}", cy=f"{y:.1f}", r=f"{radius:g}")

    def cross(self, x: float, y: float, style: str, tip: str) -> None:
        self.path(f"M{x - 4:.1f} {y - 4:.1f}l8 8m0-8l-8 8", f"cross {style}", tip)

    def text(self, x: float, y: float, words: str, style: str = "", tip: str = "") -> None:
        self._add("text", style, tip, x=f"{x:.0f}", y=f"{y:.0f}").text = words

    def _add(self, tag: str, style: str, tip: str, **attributes: str) -> Element:
        element = SubElement(self._root, tag, attributes | ({"class": style} if style else {}))
        if tip:
            SubElement(element, "title").text = tip
        return element


def _thinned(points: list[Point], buckets: int = 120) -> list[Point]:
    """Keeps each bucket's extremes, so that a spike survives."""
    size = math.ceil(len(points) / buckets)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        bucket = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {bucket[0], bucket[-1]}
    return [point for point in points if point in kept]
