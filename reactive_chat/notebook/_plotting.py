"""Bar charts that compare the latency, throughput and cost of several models."""

from collections.abc import Callable
from decimal import Decimal
from math import isnan
from textwrap import fill
from typing import Any

from reactive_chat._internal.extras import import_extra
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.price_list import Prices
from reactive_chat.notebook._tables import Results, summary

# The background is transparent, so these colors suit both light and dark themes.
_TEXT_COLOR, _ERROR_COLOR = "#737b86", "#e5484d"
_PANELS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "first_content": ("Time to first content", "#3b82f6", lambda seconds: f"{seconds:.2f} s"),
    "tokens_per_second": ("Tokens per second", "#22a565", lambda speed: f"{speed:,.{int(speed < 10)}f}"),
    "cost": ("Cost", "#d9930d", lambda cost: f"${Decimal(f'{cost:.3g}'):f}"),
}


def plot(results: Results, prices: Prices | None = None) -> Any:
    """Plot the time to first content, tokens per second and cost of each response.

    Args:
        results: Any input that `summary` accepts, or the DataFrame that it returned.
        prices: Prices that override the built-in price table. Ignored for a DataFrame.

    Returns:
        A matplotlib `Figure` with one bar chart for each metric.

    Raises:
        ConfigurationError: `results` is empty, or is a DataFrame without the columns of `summary`.
    """
    pyplot = import_extra("matplotlib.pyplot", "notebook")
    is_table = isinstance(results, import_extra("pandas", "notebook").DataFrame)
    table: Any = results if is_table else summary(results, prices)
    if table.empty or not {*_PANELS, "estimated", "error"} <= set(table.columns):
        raise ConfigurationError("'results' must hold at least one response, or be a summary() DataFrame")
    size = 9, 0.55 + 0.42 * len(table)
    figure, panels = pyplot.subplots(1, len(_PANELS), figsize=size, sharey=True, layout="constrained")
    pyplot.close(figure)  # Otherwise a notebook displays the figure twice.
    figure.set_facecolor("none")
    for axes, column in zip(panels, _PANELS, strict=True):
        _draw_panel(axes, table, column)
    labels = [fill(str(label), 32, max_lines=2, placeholder="…") for label in table.index]
    panels[0].set_yticks(range(len(table)), labels, parse_math=False)
    panels[0].set_ylim(len(table) - 0.5, -0.5)
    return figure


def _draw_panel(axes: Any, table: Any, column: str) -> None:
    title, color, format_value = _PANELS[column]
    for row, (value, is_estimate, error) in enumerate(table[[column, "estimated", "error"]].to_numpy()):
        style = {"color": _ERROR_COLOR if error else _TEXT_COLOR, "va": "center", "parse_math": False}
        if isnan(value):
            label, value = "failed" if error else "unknown", 0
            style["style"] = "italic"
        else:
            axes.barh(row, value, height=0.56, color=color)
            prefix = "~" if is_estimate and column != "first_content" else ""
            label = prefix + format_value(value) + (", failed" if error else "")
        axes.annotate(label, (value, row), (5, 0), textcoords="offset points", **style)
    axes.set_title(title, loc="left", color=_TEXT_COLOR, fontsize=10.5, fontweight="bold")
    axes.set(xlim=(0, 1.5 * table[column].fillna(0).max() or 1), xticks=[], facecolor="none")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_TEXT_COLOR)
    axes.tick_params(length=0, pad=8, labelcolor=_TEXT_COLOR)
