"""Run the stress tests: python -m tests.stress [NAME ...]"""

import argparse
import importlib
import resource
import time

from tests.support.loops import use_uvloop

# The size of each check, as (full, short).
SIZES = {
    "concurrency": (10_000, 500),
    "soak": (200_000, 4_000),
    "faults": (10_000, 600),
    "races": (20_000, 600),
    "sizes": (1_000_000, 10_000),
    "limits": (1, 1),
    "runs": (1_000, 40),
    "fuzz": (1_000_000, 10_000),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(SIZES)} (default: all)")
    parser.add_argument("--short", action="store_true", help="use the reduced sizes that pytest runs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--uvloop", action="store_true")
    arguments = parser.parse_args()
    if arguments.uvloop:
        use_uvloop()
    if unknown := set(arguments.names) - SIZES.keys():
        parser.error(f"NAME must be one of {', '.join(SIZES)}, got {min(unknown)!r}")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for name in arguments.names or SIZES:
        check, start = importlib.import_module(f"{__package__}.{name}"), time.monotonic()
        summary = check.run_check(SIZES[name][arguments.short], arguments.seed)
        print(f"{name} ({time.monotonic() - start:.0f} s): {summary}", flush=True)


if __name__ == "__main__":
    main()
