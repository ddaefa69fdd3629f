"""Run the scripts as users do, in processes of their own, on configs small enough for a test."""

import atexit
import json
import multiprocessing
import os
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import torch

from tests.wall_captures import wall_cameras, write_capture

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
SCRIPTS = ["srt", "cascade", "nerf", "vae", "prior", "lvsm", "mesh_prior"]
MODES = ["prior_voxels"]  # more configs of a script
FOREVER = ("training.max_it=1e9",)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ONE_NODE = ["--standalone", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
if sys.platform == "darwin":
    ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0"


# Importing torch takes longer than a tiny run, so a script's process is forked from one that has imported it.
FORKS = multiprocessing.get_context("forkserver")
LIBRARIES = ["torch._dynamo", "scipy.optimize", "scipy.spatial", "trimesh", "pydantic.main"]
FORKS.set_forkserver_preload([*LIBRARIES, "tests.jobs"])


def run_script(command, folder, outputs, environment, limits):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    for number, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


class Forked:
    """As much of `subprocess.Popen` as the tests need."""

    def __init__(self, command, folder, environment, limits):
        self.args = command
        self.outputs = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        arguments = command, folder, [file.name for file in self.outputs], environment, limits
        self.process = FORKS.Process(target=run_script, args=arguments)
        self.process.start()
        self.pid, self.kill, self.terminate = self.process.pid, self.process.kill, self.process.terminate

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout):
        deadline = time.monotonic() + timeout
        while self.poll() is None:  # `join` would wait for orphaned loader workers too
            assert time.monotonic() < deadline, f"{self.args} hangs"
            time.sleep(0.01)
        return [file.read() for file in self.outputs]


class Job:
    """One script with its tiny config, and a run folder."""

    def __init__(self, name, folder, script=None, config=None):
        self.name, self.folder = name, Path(folder)
        self.script = script or ROOT / f"train_{name.removesuffix('_voxels')}.py"
        self.config = config or ROOT / f"tests/configs/{name}.yaml"

    def altered(self, code):
        """The same job from a copy of the script, which runs `code` just before `main`."""
        script, line = self.folder.parent / "altered" / self.script.name, 'if __name__ == "__main__":\n'
        script.parent.mkdir(exist_ok=True)
        script.write_text(self.script.read_text().replace(line, f"{textwrap.dedent(code)}\n{line}"))
        return Job(self.name, self.folder, script, self.config)

    def start(self, *words, ranks=0, torchrun=ONE_NODE, env=None, limits=None, **options):
        """With `ranks`, under torchrun. `limits` are for `resource.setrlimit`, and `options` for `Popen`."""
        command = [*map(str, [self.script, self.config, "--outdir", self.folder, *words])]
        folder, environment = self.folder.parent, os.environ | ENVIRONMENT | (env or {})
        if self.name == "mesh_prior" and not (folder / "tiny_vae.pt").exists():
            (folder / "tiny_vae.pt").symlink_to(FIXTURES / "format_1/vae/model.pt")
        if self.name == "cascade" and not (folder / "captures").exists():
            for seed, name in enumerate(["train/a", "train/b", "val/c", "val/d", "val/e", "test/f"]):
                write_capture(folder / "captures" / name, wall_cameras(5, (24, 32)), seed)
        if not ranks and not options:
            return Forked(command, folder, environment, limits or {})
        launcher = [*TORCHRUN, *torchrun, f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*launcher, *command], text=True, cwd=folder, env=environment, **options)

    def run(self, *words, timeout=180, **options):
        result = finish(self.start(*words, **options), timeout)
        assert result.returncode == 0, result.stderr
        return result

    def refusal(self, *words, **options):
        """The message of a command that must fail cleanly."""
        result = finish(self.start(*words, **options))
        assert result.returncode != 0, result.stdout
        assert "Traceback" not in result.stderr and len(result.stderr.splitlines()) <= 2, result.stderr
        return result.stderr

    def scores(self, *words, **options):
        return json.loads(self.run("--eval-only", *words, **options).stdout.splitlines()[-1])

    def rows(self, split=None):
        rows = [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        return [row for row in rows if split in (None, row["split"])]

    def checkpoint(self, name="model.pt"):
        return torch.load(self.folder / name, weights_only=True)

    def wait_until_training(self, process, steps=3):
        log = self.folder / "metrics.jsonl"
        before = log.read_text().count("\n") if log.exists() else 0
        wait_for(lambda: log.exists() and log.read_text().count("\n") >= before + steps, process)


def finish(process, timeout=180):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_for(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"the job ended or hung: {finish(process).stderr}")
        time.sleep(0.02)


def assert_same_bits(a, b):
    assert a["it"] == b["it"]
    torch.testing.assert_close(a["model"], b["model"], rtol=0, atol=0)
    torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], rtol=0, atol=0)


def untimed(row):
    return {key: value for key, value in row.items() if key != "t" and not key.endswith("_time")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
