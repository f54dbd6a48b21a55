"""Compare client CPU (all threads, after a warm-up) with the peers'. Every client streams its answer."""

import argparse
import resource
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from . import protocols
from .clients import get_clients
from .loads import LOADS
from .runner import TIMED_OUT, Row, Runner
from .table import format_table

OPEN_FILE_LIMIT = 16_384


def parse_sampling_arguments(parser):
    parser.add_argument("--repeat", type=int, help="samples for each median (default: 3, or 1 with --quick)")
    parser.add_argument("--quick", action="store_true", help="a tenth of the streams, chunks and requests")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one sample (default: 60)")
    arguments = parser.parse_args()
    if arguments.repeat is None:
        arguments.repeat = 1 if arguments.quick else 3
    if arguments.repeat < 1:
        parser.error(f"--repeat must be at least 1, got {arguments.repeat}")
    return arguments


def get_exit_code(rows):
    """Return 1 if any client failed. A peer's timeout is a valid result, not a failure."""
    return int(any(row.error and (row.client.is_ours or row.error != TIMED_OUT) for row in rows))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--load", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument(
        "--protocol", nargs="+", choices=protocols.list_names(), default=protocols.list_names()
    )
    parser.add_argument("--client", nargs="+", default=["*"], help="names or patterns, such as 'ours-*'")
    parser.add_argument("--tls", action="store_true", help="serve HTTPS")
    arguments = parse_sampling_arguments(parser)
    names = {
        name for protocol in arguments.protocol for name in get_clients(protocols.load_protocol(protocol))
    }
    for pattern in arguments.client:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no client matches {pattern!r}; choose from {', '.join(sorted(names))}")
    return arguments


def select_rows(protocol, load_name, arguments):
    load = LOADS[load_name].reduce_size() if arguments.quick else LOADS[load_name]
    return [
        Row(protocol, load_name, load, client)
        for client in sorted(
            get_clients(protocols.load_protocol(protocol)).values(), key=lambda client: client.kind
        )
        if client.can_run(LOADS[load_name]) and any(fnmatch(client.name, name) for name in arguments.client)
    ]


def raise_open_file_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILE_LIMIT:
        limit = OPEN_FILE_LIMIT if hard == resource.RLIM_INFINITY else min(OPEN_FILE_LIMIT, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))


def main():
    arguments = parse_arguments()
    raise_open_file_limit()
    runner = Runner(arguments.timeout)
    results = []
    with tempfile.TemporaryDirectory() as directory:
        if arguments.tls:
            runner.use_tls(Path(directory))
        for protocol in arguments.protocol:
            for load_name in arguments.load:
                if not LOADS[load_name].supports_protocol(protocol):
                    continue
                print(f"Running {protocol}, {load_name}", file=sys.stderr)
                rows = select_rows(protocol, load_name, arguments)
                runner.collect_samples(rows, arguments.repeat)
                results += rows
    print(format_table(results))
    return get_exit_code(results)


if __name__ == "__main__":
    sys.exit(main())
