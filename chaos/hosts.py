"""Train on a standalone Spark cluster of three hosts, through a partition that heals and one that does not.

Each host is a network namespace with a loopback of its own. Run this through `scripts/hosts`, which first moves into
namespaces of its own, so that nothing here reaches the machine's network or outlives the script.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pyspark

from chaos import workload
from chaos.leftovers import open_channels
from distnn import Trainer
from distnn.callbacks import Callback
from distnn.spark import SparkTrainer

DRIVER = "192.0.2.1"
HOSTS = {"one": "192.0.2.11", "two": "192.0.2.12", "three": "192.0.2.13"}
MASTER = f"spark://{DRIVER}:7077"
EPOCHS = 8
# The exchange, the host that is cut off, and whether that heals.
SCENARIOS = [("driver", "one", True), ("peer", "two", True), ("peer", "three", False), ("driver", "two", False)]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def require_own_network():
    if os.getpid() != 1 or any(Path("/proc/net/route").read_text().splitlines()[1:]):
        raise SystemExit("This changes the network that it runs in, so start it through scripts/hosts.")


def build_network(hosts):
    ip("link set lo up")
    ip("link add switch type bridge")
    ip(f"address add {DRIVER}/24 dev switch")
    ip("link set switch address 02:00:00:00:00:01 up")  # Otherwise it borrows a port's, and changes it with them.
    for host, address in hosts.items():
        ip(f"netns add {host}")
        ip(f"link add {host} up master switch type veth peer name eth0 netns {host}")
        for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            ip(f"-n {host} {command}")


def start_daemon(arguments, address, folder, config, prefix=()):
    environment = os.environ | {
        "SPARK_HOME": str(Path(pyspark.__file__).parent),
        "SPARK_LOCAL_IP": address,
        "SPARK_LOCAL_HOSTNAME": address,
        "SPARK_LOCAL_DIRS": str(folder / address),
        "SPARK_DAEMON_MEMORY": "256m",
        "SPARK_DAEMON_JAVA_OPTS": " ".join(f"-D{key}={value}" for key, value in config.items()),
    }
    command = [*prefix, Path(pyspark.__file__).with_name("bin") / "spark-class", *arguments.split()]
    with open(folder / f"{address}.log", "wb") as log:
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def start_spark(folder, tls, timeout_s):
    config = {  # By default Spark takes two minutes to give up on a host.
        "spark.network.timeout": f"{2 * timeout_s + 10}s",
        "spark.network.timeoutInterval": "3s",
        "spark.executor.heartbeatInterval": "3s",
    }
    if not tls:
        config["spark.distnn.tls.enabled"] = "false"
    os.environ.update(SPARK_LOCAL_IP=DRIVER, SPARK_LOCAL_HOSTNAME=DRIVER)
    start_daemon("org.apache.spark.deploy.master.Master", DRIVER, folder, config)
    for host, address in HOSTS.items():
        worker = f"org.apache.spark.deploy.worker.Worker --cores 1 --memory 512m --work-dir {folder / host} {MASTER}"
        start_daemon(worker, address, folder, config, ["ip", "netns", "exec", host])
    config |= {"spark.driver.host": DRIVER, "spark.driver.bindAddress": DRIVER}
    return workload.start_cluster(len(HOSTS), MASTER, config)


class Partition(Callback):
    """Silently drops a host's packets, from the middle of the third epoch."""

    def __init__(self, host, lasts_s):
        self._timers = [threading.Timer(0.02, ip, [f"link set {host} nomaster"])]
        if lasts_s:
            self._timers.append(threading.Timer(lasts_s, ip, [f"link set {host} master switch"]))

    def on_epoch_end(self, record):
        for timer in self._timers if record["epoch"] == 2 else ():
            timer.start()

    def on_fit_end(self):
        for timer in self._timers:
            timer.join()


class Witness:
    """A transform that changes no batch, and notes how each task is connected, in the name of a file."""

    def __init__(self, folder):
        self._folder, self._task = folder, None

    def __call__(self, batch, rng):
        context = pyspark.TaskContext.get()
        if context and self._task != context.taskAttemptId():
            self._task = context.taskAttemptId()
            channels = open_channels()
            host = max(channel.own_host for channel in channels)  # Accepted ones have none.
            for channel in channels:
                link = "memory" if channel.local else "tls" if channel.encrypted else "tcp"
                (self._folder / f"{host} {link}").touch()
        return batch


def problems_of(exchange, partition, timeout_s, link, expected):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"exchange": exchange, "timeout": timeout_s, "callbacks": [partition]}
        history, digest = workload.fit(SparkTrainer, EPOCHS, transform=[Witness(Path(folder))], **settings)
        addresses, links = map(set, zip(*(name.split() for name in os.listdir(folder))))
    if len(addresses) < 2 or links != {link}:
        yield f"Tasks ran on {sorted(addresses)} and used {sorted(links)}, not several hosts and {link}."
    if not history.restarts:
        yield "The partition did not disturb the fit."
    if digest != expected:
        yield "The weights or scores differ from those of an undisturbed run."


def main():
    parser = argparse.ArgumentParser("scripts/hosts", description=__doc__.splitlines()[0])
    parser.add_argument("--no-tls", dest="tls", action="store_false", help="send gradients unencrypted")
    parser.add_argument("--timeout", type=int, default=10, help="the fits' timeout, in seconds (default: 10)")
    args = parser.parse_args()
    require_own_network()
    logging.basicConfig(format="%(asctime)s %(message)s")
    _, expected = workload.fit(Trainer, EPOCHS)
    build_network(HOSTS)
    failed, hosts, link = False, len(HOSTS), "tls" if args.tls else "tcp"
    folder = Path(tempfile.mkdtemp(prefix="distnn-hosts-"))
    print(f"Starting Spark. Its logs are in {folder}.", flush=True)
    with start_spark(folder, args.tls, args.timeout):
        for exchange, host, heals in SCENARIOS:
            lasts_s = 1.5 * args.timeout if heals else None
            workload.await_executors(hosts)
            problems = list(problems_of(exchange, Partition(host, lasts_s), args.timeout, link, expected))
            what = f"{exchange}, host {host} cut off {f'for {lasts_s:g} s' if lasts_s else 'for good'}"
            print(f"{what}: {' '.join(problems) or 'the same bits.'}", flush=True)
            failed |= bool(problems)
            hosts -= not heals
    if not failed:
        shutil.rmtree(folder, ignore_errors=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
