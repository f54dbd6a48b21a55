"""Total CPU time of the CLI, compared with a minimal equivalent program on the openai SDK."""

import argparse
import resource
import subprocess
import sys
from functools import partial

from .loads import Load
from .runner import ROOT, Runner, measure_medians

SDK_PROGRAM = """
import sys, openai
messages = [{"role": "user", "content": sys.argv[1]}]
for chunk in openai.OpenAI().chat.completions.create(model="x", messages=messages, stream=True):
    if chunk.choices and chunk.choices[0].delta.content:
        print(chunk.choices[0].delta.content, end="", flush=True)
"""
COMMANDS = {"ours": ["-m", "reactive_chat", "--model", "openai:x"], "openai": ["-c", SDK_PROGRAM]}


def measure_cpu_milliseconds(arguments, load):
    runner = Runner(timeout=None)
    with runner.run_server("openai", load) as origin:
        environment = runner.environment | {"OPENAI_BASE_URL": f"{origin}/v1", "OPENAI_API_KEY": "k"}
        command = [sys.executable, *arguments, load.build_input().messages[0]["content"]]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = subprocess.run(command, cwd=ROOT, env=environment, input=b"", capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert result.stdout.decode().rstrip() == "".join(load.generate_tokens()).rstrip(), result.stderr
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    repeat = parser.parse_args().repeat
    print(f"| Chunks | ours, ms | openai, ms | openai / ours |\n{'|---' * 4}|")
    for chunks in 1, 10_000:
        take_sample = partial(measure_cpu_milliseconds, load=Load("process", chunks=chunks))
        measure_medians(take_sample, COMMANDS.values(), 1)  # Compiles the bytecode.
        ours, peer = measure_medians(take_sample, COMMANDS.values(), repeat)
        print(f"| {chunks:,} | {ours:.0f} | {peer:.0f} | {peer / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
