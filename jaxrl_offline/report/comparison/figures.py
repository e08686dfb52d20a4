"""`plot_comparison` draws a comparison with matplotlib, which is an optional extra and so is imported when used."""

import math
import textwrap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

from jaxrl_offline.comparison.results import Comparison, Curve, Statistic, lower_is_better
from jaxrl_offline.comparison.summary import MAX_METHODS
from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.report.comparison.text import iqms_by_title, task_text, unit_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

FigureName: TypeAlias = Literal["all", "curves", "aggregates", "profiles", "improvements"]

WIDTH = 7.0
"""In inches, which is about the width of a paper's text."""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c564b")
_LOGGED: dict[str, Any] = {"color": "black", "linestyle": (0, (1, 1.5)), "linewidth": 1.2}
_FAILED: dict[str, Any] = {"color": "grey", "linestyle": "", "marker": "X", "markeredgecolor": "black", "zorder": 3}
_TASKS_IN_A_ROW = 3
_LINE_HEIGHT = 0.14
_CAPTION: dict[str, Any] = {"fontsize": 7, "color": "#555555"}


def check_matplotlib() -> None:
    """Refuse to draw if the extra is not installed."""
    if not find_spec("matplotlib"):
        raise InputError("Figures need an extra: pip install 'jaxrl-offline[plots]'.")


def plot_comparison(comparison: Comparison, figure: FigureName = "all") -> "Figure":
    """Draw a comparison, and return the matplotlib figure. It needs the extra `plots`.

    Args:
        comparison: What `compare` returned. Of over 12 methods, the best 12 are drawn.
        figure: The learning `curves`, the interquartile means (`aggregates`), the performance `profiles`, the
            probabilities of `improvements`, or `all` on one page. One that has nothing to show says why.
    """
    if not isinstance(comparison, Comparison):
        raise InputError(f"plot_comparison takes what compare returns, not {type(comparison).__name__}.")
    if figure not in (known := get_args(FigureName)):
        raise InputError(f'A comparison has no figure "{figure}". {suggest(str(figure), known)}')
    check_matplotlib()
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    parts = [FIGURES[name](comparison) for name in FIGURES if figure in (name, "all")]
    heights = [part.height for part in parts]
    with rc_context({"font.size": 8, "axes.titlesize": 9, "axes.spines.top": False, "axes.spines.right": False}):
        page = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
        places = page.subfigures(len(parts), squeeze=False, height_ratios=heights)[:, 0] if parts[1:] else [page]
        for part, place in zip(parts, places, strict=True):
            part.draw(place)
        if len(comparison.methods) > MAX_METHODS:
            page.suptitle(f"The best {MAX_METHODS} of {len(comparison.methods):,} methods", fontsize=9)
    return page


def draw_curve(axes: "Axes", curve: Curve, among: int = 1, **style: Any) -> None:
    """Draw a learning curve with its band, which is fainter `among` many others."""
    (line,) = axes.plot(curve.x, curve.value, marker="o" if len(curve.x) == 1 else "", markersize=3, **style)
    if curve.low and curve.high:
        axes.fill_between(curve.x, curve.low, curve.high, color=line.get_color(), alpha=_opacity(among), linewidth=0)


class _Part(NamedTuple):
    height: float
    draw: Callable[["FigureBase"], None]


def _curves(result: Comparison) -> _Part:
    styles = _styles(result)
    drawn = [each for each in result.results if each.curve and each.method in styles]
    if not drawn:
        return _message(
            "No learning curves: the runs have no rollouts from their training. Train with --set rollout_every=N."
        )
    columns = min(len(result.tasks), _TASKS_IN_A_ROW)
    rows = math.ceil(len(result.tasks) / columns)
    keys = _keys(result, {each.method for each in drawn})
    keys |= {"logged": _LOGGED} if any(task.logged_return is not None for task in result.tasks) else {}
    keys |= {"a seed failed": _FAILED} if any(each.count("failed") for each in drawn) else {}

    def draw(figure: "FigureBase") -> None:
        from matplotlib.ticker import EngFormatter, MaxNLocator

        grid = figure.subplots(rows, columns, squeeze=False)
        for axes, task in zip(grid.flat, result.tasks, strict=False):
            own = [(each.curve, each) for each in drawn if each.task == task.name and each.curve]
            for curve, each in reversed(own):  # The best goes on top.
                draw_curve(axes, curve, len(own), **styles[each.method])
                if each.count("failed"):
                    axes.plot(curve.x[-1], curve.value[-1], **_FAILED | {"color": styles[each.method]["color"]})
            if task.logged_return is not None:
                axes.axhline(task.logged_return, **_LOGGED)
            axes.set(title=_plain(task_text(task), 90 // columns), xlabel="Updates", xlim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
            axes.locator_params(axis="y", nbins=6)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.25)
        for axes in grid[:, 0]:
            axes.set_ylabel("Return")
        for axes in grid.flat[len(result.tasks) :]:
            axes.set_visible(False)
        _legend(figure, keys)

    return _Part(rows * (2.1 if columns > 1 else 3) + _legend_height(keys), draw)


def _aggregates(result: Comparison) -> _Part:
    styles = _styles(result)
    panels = iqms_by_title(result)
    columns = min(len(panels), _TASKS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    labels = [_plain(_label(result, name), 45) for name in styles]
    titles = [_plain(title, 75 // columns) for title in panels]
    caption = _caption(values[name] for values in panels.values() for name in styles if name in values)

    def draw(figure: "FigureBase") -> None:
        grid = figure.subplots(rows, columns, squeeze=False, sharey=True)
        for axes, title, values in zip(grid.flat, titles, panels.values(), strict=False):
            _intervals(axes, labels, [values.get(name, Statistic(None)) for name in styles], list(styles.values()))
            axes.set_xlabel(title)
        for axes in grid.flat[len(panels) :]:
            axes.set_visible(False)
        figure.supxlabel(caption, **_CAPTION)

    return _Part(rows * (_height_of(labels, len(labels)) + _LINE_HEIGHT * _lines(titles)) + _LINE_HEIGHT, draw)


def _profiles(result: Comparison) -> _Part:
    styles = _styles(result)
    profiles = {each.name: each.profile for each in result.methods if each.profile and each.name in styles}
    if not profiles:
        return _message(f"No performance profiles. {result.methods[0].iqm.reason}")
    keys = _keys(result, profiles)
    scores = [score for profile in profiles.values() for score in profile.x]
    room = 0.04 * (max(scores) - min(scores)) or 1
    ends = [min(scores) - room, max(scores) + room]
    minimize = lower_is_better(result.tasks)
    worst, best = reversed(ends) if minimize else ends

    def draw(figure: "FigureBase") -> None:
        axes = figure.subplots()
        for name, profile in reversed(profiles.items()):
            x = [worst, *profile.x, best]
            axes.step(x, [1, *profile.value, 0], where="post", **styles[name])
            if profile.low and profile.high:
                band = [1, *profile.low, 0], [1, *profile.high, 0]
                axes.fill_between(
                    x, *band, step="post", color=styles[name]["color"], alpha=_opacity(len(profiles)), linewidth=0
                )
        axes.set(xlim=ends, xlabel=f"Threshold on the {unit_text(result)}")
        axes.set_ylabel(f"Share of trials {'below' if minimize else 'above'} the threshold")
        axes.grid(alpha=0.25)
        _legend(figure, keys)

    return _Part(2.6 + _legend_height(keys), draw)


def _improvements(result: Comparison) -> _Part:
    styles = _styles(result)
    # Only a baseline is in every pair, and it is shown however badly it does.
    others_shown = (
        styles if len({pair.other for pair in result.improvements}) > 1 else {each.name for each in result.methods}
    )
    shown = [pair for pair in result.improvements if pair.method in styles and pair.other in others_shown]
    if not (pairs := [pair for pair in shown if pair.probability.value is not None]):
        reason = shown[0].probability.reason if shown else "No two methods have a task in common."
        return _message(f"No probabilities of improvement. {reason}")
    caption = _caption(pair.probability for pair in pairs)
    if left_out := len(shown) - len(pairs):
        caption += f" {left_out} pair(s) with a failed trial have no value."
    labels, others = ([_plain(getattr(pair, side), 36) for pair in pairs] for side in ("method", "other"))

    def draw(figure: "FigureBase") -> None:
        axes = figure.subplots()
        axes.axvline(0.5, color="black", linewidth=0.8)
        _intervals(axes, labels, [pair.probability for pair in pairs], [styles[pair.method] for pair in pairs])
        axes.set(
            xlim=(-0.02, 1.02), xlabel="Probability that the method on the left does better than that on the right"
        )
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(pairs)), others)
        right.tick_params(length=0)
        figure.supxlabel(caption, **_CAPTION)

    return _Part(_height_of([*labels, *others], len(pairs)) + 2 * _LINE_HEIGHT, draw)


FIGURES: dict[FigureName, Callable[[Comparison], _Part]] = {
    "curves": _curves,
    "aggregates": _aggregates,
    "profiles": _profiles,
    "improvements": _improvements,
}


def _intervals(
    axes: "Axes", labels: Sequence[str], statistics: Sequence[Statistic], styles: Sequence[Mapping[str, Any]]
) -> None:
    """Draw a row for each statistic. One without an interval is a hollow dot."""
    for row, (statistic, style) in enumerate(zip(statistics, styles, strict=True)):
        colour = style["color"]
        if statistic.value is None:
            place = axes.get_yaxis_transform()
            axes.text(0.5, row, "no value", transform=place, ha="center", va="center", color="grey")
            continue
        if statistic.low is not None and statistic.high is not None:
            axes.plot([statistic.low, statistic.high], [row, row], color=colour, linewidth=2, solid_capstyle="butt")
        filling = "white" if statistic.low is None else colour
        axes.plot(statistic.value, row, "o", color=colour, markerfacecolor=filling, markersize=5)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(alpha=0.25)


def _styles(result: Comparison) -> dict[str, dict[str, Any]]:
    """Return the line of each method that is drawn, which is the same in every figure."""
    return {
        method.name: {"color": _COLOURS[index % len(_COLOURS)], "linestyle": "-" if index < len(_COLOURS) else "--"}
        for index, method in enumerate(result.methods[:MAX_METHODS])
    }


def _label(result: Comparison, method: str) -> str:
    """Return a method's name, with how many of its trials failed or diverged."""
    own = [each for each in result.results if each.method == method]
    counts = {status: sum(each.count(status) for each in own) for status in ("failed", "diverged")}
    trouble = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    return f"{method} ({trouble})" if trouble else method


def _plain(text: str, width: int) -> str:
    """Wrap a user's text, and keep matplotlib from reading what stands between dollar signs as a formula."""
    return textwrap.fill(text, width, max_lines=4, placeholder=" …").replace("$", r"\$")


def _keys(result: Comparison, drawn: Container[str]) -> dict[str, dict[str, Any]]:
    """Return the legend's entries, which also name the methods that have no line."""
    styles = _styles(result).items()
    return {
        _label(result, name) + ": no line" * (name not in drawn): style if name in drawn else {"linestyle": ""}
        for name, style in styles
    }


def _caption(statistics: Iterable[Statistic]) -> str:
    hollow = any(each.value is not None and each.low is None for each in statistics)
    return "Bars are 95% bootstrap intervals." + " A hollow dot has too few seeds for one." * hollow


def _opacity(bands: int) -> float:
    return min(0.18, 0.6 / bands)


def _lines(labels: Sequence[str]) -> int:
    return 1 + max(label.count("\n") for label in labels)


def _height_of(labels: Sequence[str], rows: int) -> float:
    return 0.55 + rows * (0.03 + _LINE_HEIGHT * _lines(labels))


def _legend_columns(keys: Mapping[str, Any]) -> int:
    return max(1, min(len(keys), 110 // (max(map(len, keys)) + 9)))


def _legend_height(keys: Mapping[str, Any]) -> float:
    return 0.1 + 0.17 * math.ceil(len(keys) / _legend_columns(keys))


def _legend(figure: "FigureBase", keys: Mapping[str, Mapping[str, Any]]) -> None:
    from matplotlib.lines import Line2D

    # Set afterwards, because some versions of matplotlib leave out a label that starts with an underscore.
    handles = [Line2D([], [], label="key", **style) for style in keys.values()]
    legend = figure.legend(handles=handles, loc="outside lower center", ncols=_legend_columns(keys), frameon=False)
    for text, label in zip(legend.get_texts(), keys, strict=True):
        text.set_text(_plain(label, 100))


def _message(text: str) -> _Part:
    def draw(figure: "FigureBase") -> None:
        figure.text(0.5, 0.5, _plain(text, 110), ha="center", va="center", color="grey")

    return _Part(0.6, draw)
