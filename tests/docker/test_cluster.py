"""The compose file, read by Docker's own tool, and its services' commands run as plain processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENTRYPOINT = ROOT / "docker" / "entrypoint"
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


def compose_services(**environment):
    for command in ["docker-compose"], ["docker", "compose"]:
        if shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode:
            command += ["--file", ROOT / "docker" / "compose.yaml", "config", "--format", "json"]
            return json.loads(subprocess.check_output(command, env={**os.environ, **environment}))["services"]
    pytest.skip("needs Docker Compose, which conda-forge has as docker-compose; it needs no Docker engine")


def test_compose_accepts_the_file():
    services = compose_services(WORKERS="5")
    assert services["worker"]["deploy"]["replicas"] == 5 and "ports" not in services["worker"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert {name: service["command"] for name, service in services.items()} == {
        "master": ["master"],
        "worker": ["worker"],
        "job": ["quickstart"],
    }
    [installed] = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    for role, dependant in ("master", "worker"), ("worker", "job"):
        assert services[role]["healthcheck"]["test"] == ["CMD", installed, f"check-{role}"]
        assert services[dependant]["depends_on"][role]["condition"] == "service_healthy"
    build = services["master"]["build"]
    assert Path(build["context"], build["dockerfile"]).read_text() == DOCKERFILE


def test_the_image_copies_what_is_there_and_is_not_root():
    copied = {name for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / name).exists() for name in copied) and os.access(ENTRYPOINT, os.X_OK)
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["distnn"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


class Cluster(contextlib.ExitStack):
    """Each role is a process group, as each container is."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DISTNN_SECRET_FILE": str(folder / "secret"),
            "TMPDIR": str(folder),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_CONF_DIR": str(folder),
            "SPARK_LOCAL_DIRS": str(folder),
            "SPARK_MASTER_HOST": "127.0.0.1",
            "SPARK_MASTER_PORT": free_port(),
            "SPARK_MASTER_WEBUI_PORT": free_port(),
            "SPARK_WORKER_CORES": "1",
            "SPARK_WORKER_MEMORY": "1g",
        }

    def start(self, *command, output=subprocess.DEVNULL, **environment):
        options = {"stdout": output, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        environment = {**self.environment, **environment}
        process = subprocess.Popen([ENTRYPOINT, *command], cwd=self.folder, env=environment, **options)
        self.enter_context(process)
        self.callback(kill, process)
        return process

    def start_healthy(self, role, **environment):
        assert self.start(f"check-{role}", **environment).wait() != 0
        process, deadline = self.start(role, **environment), time.monotonic() + 180
        while self.start(f"check-{role}", **environment).wait():
            assert process.poll() is None and time.monotonic() < deadline, f"The {role} did not become healthy."
            time.sleep(1)
        return process


def kill(process):
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_the_quickstart_outlasts_a_killed_worker(tmp_path):
    wait_for_both = ["cores.max 2", "scheduler.minRegisteredResourcesRatio 1"]  # So that the victim has a task.
    (tmp_path / "spark-defaults.conf").write_text("".join(f"spark.{line}\n" for line in wait_for_both))
    with Cluster(tmp_path) as cluster:
        cluster.start_healthy("master")
        victim, _ = (
            cluster.start_healthy("worker", SPARK_WORKER_WEBUI_PORT=free_port(), SPARK_WORKER_DIR=str(tmp_path / name))
            for name in ("first", "second")
        )
        job, lines = cluster.start("quickstart", "--epochs", "30", output=subprocess.PIPE), []
        for line in job.stdout:
            lines.append(line)
            if "epoch 10/30: " in line:
                kill(victim)
        output = "".join(lines)
        assert job.wait() == 0, output
    assert victim.returncode == -signal.SIGKILL and "Relaunching from step" in output, output
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 78
    assert (tmp_path / "lenet.safetensors").exists()


@pytest.mark.slow
def test_the_master_turns_away_a_job_without_its_secret(tmp_path):
    (tmp_path / "job.py").write_text("import pyspark; print('Admitted as', pyspark.SparkContext().applicationId)")
    (tmp_path / "other").write_text("another secret")
    with Cluster(tmp_path) as cluster:
        cluster.start_healthy("master")
        job = cluster.start("submit", "job.py", output=subprocess.PIPE, DISTNN_SECRET_FILE=str(tmp_path / "other"))
        verdict = next(line for line in job.stdout if "Admitted as" in line or "Failed to connect to master" in line)
    assert "Failed" in verdict and (tmp_path / "secret").stat().st_mode & 0o077 == 0
