"""Client CPU for a tool loop, partial output, advisors, front-end protocols, a cache and a fallback."""

import argparse
import sys

from ..__main__ import get_exit_code, parse_sampling_arguments
from ..runner import Row, Runner
from ..table import format_table
from .clients import get_task_clients
from .tasks import TASKS


class FeatureRunner(Runner):
    """Starts this package's server and worker, passing the task name instead of the protocol."""

    def __init__(self, task, timeout):
        super().__init__(timeout)
        self.task = task

    def _build_process_options(self, module, protocol, *arguments):
        return super()._build_process_options(f"features.{module}", self.task, *arguments)


def main():
    names = list(get_task_clients("tools"))
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.features", description=__doc__)
    parser.add_argument("--task", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--client", nargs="+", choices=names, default=names)
    arguments = parse_sampling_arguments(parser)
    rows = []
    for task in arguments.task:
        print(f"Running {task}", file=sys.stderr)
        load = TASKS[task].reduce_size() if arguments.quick else TASKS[task]
        clients = get_task_clients(task)
        task_rows = [Row("openai", task, load, clients[name]) for name in arguments.client if name in clients]
        FeatureRunner(task, arguments.timeout).collect_samples(task_rows, arguments.repeat)
        rows += task_rows
    print(format_table(rows))
    return get_exit_code(rows)


if __name__ == "__main__":
    sys.exit(main())
