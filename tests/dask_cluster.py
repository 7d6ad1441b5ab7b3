"""A real Dask scheduler and workers, as processes on loopback."""

import json
import subprocess
import sys
from contextlib import ExitStack

import psutil

from tests.servers import until

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.workers = []
        self._folder = folder

    def start_scheduler(self, port=0):
        file = self._folder / "scheduler.json"
        file.unlink(missing_ok=True)
        self.scheduler = self._dask("scheduler", "--port", str(port), "--scheduler-file", str(file))
        until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, threads=1):
        flags = ["--nthreads", str(threads), "--no-nanny", "--death-timeout", "60"]
        flags += ["--local-directory", str(self._folder)]
        self.workers.append(psutil.Process(self._dask("worker", self.address, *flags).pid))

    def solvers(self):
        """The processes that the Dask workers host."""
        return [child for worker in self.workers for child in worker.children()]

    def _dask(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        process = self.enter_context(subprocess.Popen(command, cwd=self._folder))
        self.callback(process.kill)
        return process
