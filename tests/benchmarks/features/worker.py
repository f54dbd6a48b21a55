"""The client process. It runs one task, checks every answer, and prints its CPU and wall seconds."""

import json
import os
import sys

from ..protocols.openai import BASE_PATH
from ..worker import measure_load
from .clients import get_task_clients
from .tasks import TASKS

if __name__ == "__main__":
    task, fields, client, origin = json.loads(sys.argv[1])
    sample = measure_load(get_task_clients(task)[client], origin + BASE_PATH, TASKS[task]._make(fields))
    print(json.dumps(sample), flush=True)
    os._exit(0)
