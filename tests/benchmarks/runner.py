"""Starts a new server process and a new client process for every sample."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.support.offline import OFFLINE_ENVIRONMENT

from .clients import Client
from .loads import Load

ROOT = Path(__file__).parents[2]
TIMED_OUT = "timed out"
# Nothing else is inherited: no proxy, key or tracing flag, and no PYTHONDONTWRITEBYTECODE.
INHERITED_VARIABLES = ("PATH", "HOME", "TMPDIR", "PYTHONPATH", "LD_LIBRARY_PATH")


class Sample(NamedTuple):
    cost: float  # seconds of CPU, or KiB for the memory load
    wall: float


class SampleError(Exception):
    """The client failed, returned incorrect text or timed out."""


@dataclass
class Row:
    protocol: str
    load_name: str
    load: Load
    client: Client
    samples: list[Sample] = field(default_factory=list)
    error: str | None = None


def measure_medians(take_sample, candidates, repeat):
    """Return each candidate's median. Samples are interleaved, so that noise affects them equally."""
    rounds = [[take_sample(candidate) for candidate in candidates] for _ in range(repeat)]
    return [median(samples) for samples in zip(*rounds, strict=True)]


class Runner:
    def __init__(self, timeout):
        self.timeout = timeout
        self.certificate = None
        inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        self.environment = inherited | OFFLINE_ENVIRONMENT

    def use_tls(self, directory):
        import certifi
        import trustme

        authority = trustme.CA()
        self.certificate = str(directory / "server.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.certificate)
        # The default CA certificates are included, because loading them is part of the startup cost.
        bundle = directory / "authorities.pem"
        bundle.write_bytes(Path(certifi.where()).read_bytes() + authority.cert_pem.bytes())
        for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
            self.environment[name] = str(bundle)

    def collect_samples(self, rows, repeat):
        """Add `repeat` interleaved samples to each row. A client is not sampled again after it fails."""
        for round_index in range(-1, repeat):
            for row in rows:
                # Round -1 runs only for cold starts, to compile the bytecode of their imports.
                if row.error or (round_index < 0 and not row.load.is_cold_start):
                    continue
                try:
                    with self.run_server(row.protocol, row.load) as origin:
                        sample = self.take_sample(row.protocol, row.load, row.client.name, origin)
                except SampleError as error:
                    row.error = str(error)
                else:
                    if round_index >= 0:
                        row.samples.append(sample)

    @contextlib.contextmanager
    def run_server(self, protocol, load):
        process = self._build_process_options("server", protocol, load, self.certificate)
        with subprocess.Popen(**process, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            try:
                port = int(server.stdout.readline())
                yield f"{'https' if self.certificate else 'http'}://127.0.0.1:{port}"
            finally:
                server.kill()

    def take_sample(self, protocol, load, client_name, origin):
        process = self._build_process_options("worker", protocol, load, client_name, origin)
        try:
            worker = subprocess.run(**process, capture_output=True, timeout=self.timeout)
        except subprocess.TimeoutExpired:
            raise SampleError(TIMED_OUT) from None
        if worker.returncode:
            print(f"{client_name} failed:\n{worker.stderr}", file=sys.stderr)
            last_line = worker.stderr.strip().rpartition("\n")[2]
            raise SampleError(f"failed: {last_line[:100] or worker.returncode}")
        return Sample(*json.loads(worker.stdout.splitlines()[-1]))

    def _build_process_options(self, module, *arguments):
        command = [sys.executable, "-m", f"{__package__}.{module}", json.dumps(arguments)]
        return {"args": command, "cwd": ROOT, "env": self.environment, "text": True}
