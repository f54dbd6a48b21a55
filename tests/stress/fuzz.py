"""Fuzzes every parser. Responses and stored files may raise only ChatError, and request bodies a 400."""

import logging
import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.benchmarks.runner import ROOT
from tests.stress.fuzz_mutators import mutate_event_frame, mutate_json_line
from tests.stress.fuzz_targets import TARGETS


def run_check(size, seed):
    for target in TARGETS:
        with tempfile.TemporaryDirectory() as directory:
            flags = [
                f"-runs={size // len(TARGETS)}",
                f"-seed={seed}",
                f"-artifact_prefix={directory}/",
                "-timeout=60",
            ]
            command = [sys.executable, "-m", __name__, target, directory, *flags]
            result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, f"{target}:\n{result.stdout[-3000:]}{result.stderr[-1000:]}"
    return f"{size:,} inputs over {len(TARGETS)} parsers raised only ChatError or a 400"


def main(target, directory, *flags):
    import atheris

    logging.disable(logging.WARNING)  # A corrupt record is logged.
    with atheris.instrument_imports(include=["reactive_chat"]):
        from reactive_chat import ChatError

        read, seeds = TARGETS[target](target, directory)
        for data in seeds:  # Loads the modules that are imported on first use.
            with suppress(ChatError):
                read(data)
    (corpus := Path(directory) / "corpus").mkdir()
    for index, data in enumerate(seeds):
        (corpus / str(index)).write_bytes(data)

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        with suppress(ValueError, IndexError, RecursionError):
            if rng.random() < 0.6:
                return (mutate_event_frame if target == "bedrock" else mutate_json_line)(data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    def test_input(data):
        try:
            read(data)
        except ChatError as error:
            assert isinstance(error.code, str | None) and isinstance(error.status, int | None)
            str(error).encode()
        except Exception:
            print("Failing input:", data[:1500])
            raise

    atheris.Setup(["fuzz", *flags, "-max_len=12000", str(corpus)], test_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
