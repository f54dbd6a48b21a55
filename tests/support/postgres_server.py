"""A temporary PostgreSQL server on loopback, from the `postgres` program on PATH. It needs no pytest."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from tests.support.server import wait_until

PASSWORD = "test-password"


class PostgresServer:
    """Use as `with PostgresServer() as server`, and connect to `server.url` as the superuser.

    `settings` are server parameters, such as `fsync="off"`.
    """

    def __init__(self, **settings):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{port}/postgres"
        self._settings = {"listen_addresses": "127.0.0.1", "port": port, "unix_socket_directories": ""}
        self._settings |= settings

    def __enter__(self):
        with ExitStack() as stack:
            # Not pytest's temporary directory, which only its owner can enter.
            self._directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
            self._bin_directory = Path(shutil.which("postgres")).resolve().parent
            self._process_options = {"cwd": self._directory}
            self._command_prefix = []
            if os.geteuid() == 0:
                self._select_unprivileged_user()
            self._create_cluster()
            stack.callback(self.stop)
            self.start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.close()

    def start(self):
        """Start the server, and wait until it accepts connections."""
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [*self._command_prefix, self._bin_directory / "postgres", "-D", "data", *options]
        with (self._directory / "server.log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._process_options)
        wait_until(self._is_ready)

    def stop(self):
        """Disconnect the clients, and stop the server. Its data remains."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def _select_unprivileged_user(self):
        """PostgreSQL refuses to run as root, so it runs as `nobody`.

        If `nobody` cannot reach the installation, which is not always relocatable, the server runs
        as the current user, in a user namespace where that user has the id of `nobody`.
        """
        user = pwd.getpwnam("nobody")
        identity = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        if subprocess.run(["test", "-x", self._bin_directory / "postgres"], **identity).returncode:
            self._command_prefix = ["unshare", f"--map-user={user.pw_uid}"]
        else:
            shutil.chown(self._directory, user.pw_uid)
            self._process_options |= identity

    def _create_cluster(self):
        password_file = self._directory / "password"
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)
        options = "-D data -U postgres -A scram-sha-256 -E UTF8 --no-locale --no-sync --pwfile password"
        command = [*self._command_prefix, self._bin_directory / "initdb", *options.split()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._process_options)

    def _is_ready(self):
        assert self._process.poll() is None, (self._directory / "server.log").read_text()
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True
