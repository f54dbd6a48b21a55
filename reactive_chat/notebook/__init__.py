"""Streams and responses in Jupyter."""

from typing import TYPE_CHECKING

from reactive_chat._internal.lazy_exports import export_lazily

if TYPE_CHECKING:
    from reactive_chat.notebook._live import Answers, show, side_by_side
    from reactive_chat.notebook._plotting import plot
    from reactive_chat.notebook._tables import summary, to_dataframe
    from reactive_chat.notebook._timeline import Timeline
else:
    __getattr__, __dir__ = export_lazily(
        __name__,
        {
            "_live": ["Answers", "show", "side_by_side"],
            "_plotting": ["plot"],
            "_tables": ["summary", "to_dataframe"],
            "_timeline": ["Timeline"],
        },
    )

__all__ = ["Answers", "Timeline", "plot", "show", "side_by_side", "summary", "to_dataframe"]
