"""A real Dask cluster on this machine's loopback: a scheduler and single-threaded workers, each its own process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.publishing import ROOT

ONE_CORE = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder, environment):
        self._folder, self.processes = folder, []
        self._environment = os.environ | ONE_CORE | {"PYTHONPATH": str(ROOT)} | environment

    def start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        with (self._folder / "log").open("ab") as log:
            process = subprocess.Popen(command, env=self._environment, cwd=self._folder, stdout=log, stderr=log)
        self.processes.append(process)

    def connect(self):
        from distributed import Client

        file = self._folder / "scheduler.json"
        self.start("scheduler", "--port", "0", "--scheduler-file", str(file))
        while not (file.exists() and file.read_text().rstrip().endswith("}")):
            assert self.processes[0].poll() is None, (self._folder / "log").read_text()
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)

    def add_workers(self, count):
        wanted = len(self.client.nthreads()) + count
        for _ in range(count):
            self.start("worker", self.address, "--nthreads", "1", "--no-nanny", "--memory-limit", "0")
        if count:
            self.client.wait_for_workers(wanted, 60)


@contextmanager
def local_cluster(workers, **environment):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), environment)
        try:
            cluster.connect()
            with cluster.client:
                cluster.add_workers(workers)
                yield cluster
        finally:
            for process in cluster.processes:
                process.kill()
                process.wait()
