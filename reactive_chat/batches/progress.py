"""The progress bar."""

import sys
from collections.abc import Iterable
from decimal import Decimal
from html import escape
from importlib.util import find_spec
from io import StringIO
from typing import Any

from reactive_chat._internal.extras import import_extra
from reactive_chat.batches.results import BatchResult
from reactive_chat.batches.row_meter import Charge
from reactive_chat.domain.prices import EXACT_ARITHMETIC


def create_progress_bar(progress: bool | None, total: int | None) -> ProgressBar | None:
    """If `progress` is None, there is a bar only in a terminal or notebook, and if tqdm is installed."""
    if progress is None:
        is_interactive = _is_in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        progress = is_interactive and find_spec("tqdm") is not None
    return ProgressBar(total) if progress else None


class ProgressBar:
    def __init__(self, total: int | None) -> None:
        tqdm = import_extra("tqdm", "data").tqdm
        # Without `miniters`, fast resumed rows would make tqdm skip the updates of the slow ones.
        options = {"total": total, "unit": "row", "miniters": 1}
        self._bar = _create_notebook_bar(tqdm, options) if _is_in_notebook() else tqdm(**options)
        self._token_count = self._failure_count = self._resumed_count = 0
        self._cost, self._has_unknown_cost = Decimal(0), False

    def add(self, result: BatchResult, spent: Iterable[Charge]) -> None:
        """`spent` has the requests that the row sent in this run."""
        for usage, cost in spent:
            self._token_count += usage.total_tokens or 0
            self._cost = EXACT_ARITHMETIC.add(self._cost, cost or 0)
            self._has_unknown_cost |= cost is None
        self._failure_count += result.error is not None
        self._resumed_count += result.resumed
        digit_count = 6 if 0 < self._cost < 0.001 else 4 if 0 < self._cost < 1 else 2
        amount = f"${self._cost:,.{digit_count}f}"
        if self._has_unknown_cost:
            amount = f"at least {amount}" if self._cost else "cost unknown"
        resumed = f", {self._resumed_count:,} resumed" if self._resumed_count else ""
        totals = f"{amount}, {self._token_count:,} tokens, {self._failure_count:,} failed{resumed}"
        self._bar.set_postfix_str(totals, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _create_notebook_bar(tqdm: Any, options: dict[str, Any]) -> Any:
    """The bar is plain HTML. tqdm's own needs ipywidgets, and a saved notebook loses a widget's state."""
    handle = import_extra("IPython.display", "notebook").DisplayHandle()
    handle.display({"text/plain": ""}, raw=True)

    class NotebookBar(tqdm):  # type: ignore[misc]
        def display(self, *_: object, **__: object) -> None:
            text = self.format_meter(**self.format_dict | {"ncols": 0})
            bar = f'<progress value="{self.n}" max="{self.total}"></progress> ' if self.total else ""
            # MathJax would read the text between two dollar signs as a formula, except in code.
            html = f'<div>{bar}<code style="background:none">{escape(text)}</code></div>'
            handle.update({"text/html": html, "text/plain": text}, raw=True)

    return NotebookBar(file=StringIO(), mininterval=0.25, **options)
