"""Charts are drawn as inline SVG: curves with bands, and rows of intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self
from xml.etree.ElementTree import Element

from jaxrl_offline.report.page.elements import element

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#555555")
_LABEL_LETTERS = 44


class Interval(Protocol):
    """An interval is anything with two ends, which are None if it was withheld."""

    @property
    def low(self) -> float | None:
        """Return the lower end."""

    @property
    def high(self) -> float | None:
        """Return the upper end."""


@dataclass(frozen=True)
class Point:
    """A point is a value to plot, with its interval if it has one."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, value: float, interval: Interval) -> Self:
        """Return the point with this value and this interval's ends."""
        return cls(value, interval.low, interval.high)

    @property
    def extent(self) -> tuple[float, float]:
        """Return the interval's ends, or the value twice if there is no interval."""
        return (self.value, self.value) if self.low is None or self.high is None else (self.low, self.high)


@dataclass(frozen=True)
class Axis:
    """An axis maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float) -> Self:
        """Return an axis that covers these values, with a small margin."""
        low, high = min(values), max(values)
        margin = max(0.04 * (high - low), 1e-3 * abs(high)) or 1
        return cls(low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """Return two to five round numbers on the axis."""
        unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 5))
        step = next(unit * factor for factor in (1, 2, 2.5, 5, 10, 20) if (self.high - self.low) / (unit * factor) < 5)
        return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def curves(title: str, lines: Sequence[Mapping[int, Point]], dashed: Sequence[Mapping[int, Point]] = ()) -> Element:
    """Draw lines of points by step, with their bands. The nth line and the nth dashed one share a colour."""
    every = [*lines, *dashed]
    x = Axis.over([step for line in every for step in line], 62, 335)
    y = Axis.over([end for line in every for point in line.values() for end in point.extent], 175, 8)
    marks = [element("line", x1=62, x2=335, y1=y(tick), y2=y(tick), class_="grid") for tick in y.ticks()]
    marks += [element("text", f"{tick:.5g}", x=57, y=y(tick) + 4, text_anchor="end") for tick in y.ticks()]
    steps = [tick for tick in x.ticks() if tick.is_integer()]
    marks += [element("text", f"{tick:,.0f}", x=x(tick), y=192, text_anchor="middle") for tick in steps]
    for family, dashes in ((lines, "none"), (dashed, "4 3")):
        for line, colour in zip(family, COLOURS, strict=False):
            path = [f"{x(step)},{y(point.value)}" for step, point in line.items()]
            lower, upper = ([f"{x(step)},{y(point.extent[end])}" for step, point in line.items()] for end in (0, 1))
            marks.append(element("polygon", points=" ".join(lower + upper[::-1]), fill=colour, class_="band"))
            marks.append(element("polyline", points=" ".join(path), stroke=colour, stroke_dasharray=dashes))
            if len(line) == 1:
                marks += [element("circle", cx=x(step), cy=y(at.value), r=3, fill=colour) for step, at in line.items()]
    return element("figure", element("figcaption", title), _svg(title, 360, 200, marks))


def legend(labels: Sequence[str]) -> Element:
    """Return the key to the colours of `curves`."""
    keys = zip(labels, COLOURS, strict=False)
    entries = (element("li", element("b", "■ ", style=f"color:{colour}"), label) for label, colour in keys)
    return element("ul", *entries, class_="legend")


def intervals(title: str, rows: Sequence[tuple[str, Point]], logged: float | None = None) -> Element:
    """Draw labelled estimates with their intervals, and any logged value. One with no interval is a hollow dot."""
    bottom = 22 * len(rows) + 20
    x = Axis.over([end for _, point in rows for end in point.extent] + ([] if logged is None else [logged]), 290, 700)
    marks = [element("line", x1=x(tick), x2=x(tick), y1=16, y2=bottom, class_="grid") for tick in x.ticks()]
    marks += [element("text", f"{tick:.5g}", x=x(tick), y=bottom + 14, text_anchor="middle") for tick in x.ticks()]
    if logged is not None:
        marks.append(element("line", x1=x(logged), x2=x(logged), y1=14, y2=bottom, class_="logged"))
        marks.append(element("text", "logged", x=x(logged), y=10, text_anchor="middle"))
    for index, (label, point) in enumerate(rows):
        y, (low, high) = 22 * index + 30, point.extent
        short = label if len(label) <= _LABEL_LETTERS else f"{label[: _LABEL_LETTERS - 1]}…"
        marks.append(element("text", short, element("title", label), x=280, y=y + 4, text_anchor="end"))
        marks.append(element("line", x1=x(low), x2=x(high), y1=y, y2=y, class_="interval"))
        marks.append(element("circle", cx=x(point.value), cy=y, r=4, class_="hollow" if point.low is None else "dot"))
    return element("figure", element("figcaption", title), _svg(title, 730, bottom + 20, marks), class_="wide")


def _svg(title: str, width: int, height: int, marks: list[Element]) -> Element:
    return element("svg", *marks, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
