"""The results as one Markdown table."""

from statistics import median

HEADINGS = ("Protocol", "Load", "Kind", "Client", "Cost", "Range", "Wall", "Fastest peer / ours")


def format_table(rows):
    lines = [HEADINGS, *(_format_cells(row, rows) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def _format_cells(row, rows):
    labels = (row.protocol, row.load_name, row.client.kind, row.client.name)
    if row.error:
        return (*labels, row.error.replace("|", "\\|"), "", "", "")
    scale, unit = (1e3, "ms") if row.load.is_cold_start else (1e6 / row.load.units, f"µs/{row.load.unit}")
    if row.load.measures_memory:
        scale, unit = 1 / row.load.units, "KiB/stream"
    cost = [sample.cost * scale for sample in row.samples]
    return (
        *labels,
        f"{_format_number(median(cost))} {unit}",
        f"{_format_number(min(cost))} to {_format_number(max(cost))}",
        "" if row.load.is_cold_start else f"{median(sample.wall for sample in row.samples):.2f} s",
        _format_ratio(row, rows) if row.client.is_ours else "",
    )


def _format_ratio(our_row, rows):
    peers = [
        row for row in rows if _get_comparison_key(row) == _get_comparison_key(our_row) and row.client.is_peer
    ]
    fastest = min((peer for peer in peers if not peer.error), key=_get_median_cost, default=None)
    return (
        f"{_get_median_cost(fastest) / _get_median_cost(our_row):.2f}x {fastest.client.name}"
        if fastest
        else ""
    )


def _get_comparison_key(row):
    return row.protocol, row.load_name, row.client.kind


def _get_median_cost(row):
    return median(sample.cost for sample in row.samples)


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
