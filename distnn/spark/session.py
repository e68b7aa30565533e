"""Starts a quiet Spark session on this machine, for examples, tests and benchmarks."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyspark
from pyspark.sql import SparkSession

_SETTINGS = {
    "spark.app.name": "distnn",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "8",
    # Nothing leaves the machine, and floats hardly compress.
    "spark.broadcast.compress": "false",
    "spark.rdd.compress": "false",
    "spark.shuffle.compress": "false",
}


def local_session(
    cores: int | None = None, master: str | None = None, config: Mapping[str, Any] | None = None
) -> SparkSession:
    """Starts Spark on `cores` cores (all by default), listening on loopback only, or returns the running session.

    `master` replaces `local[cores]`, for example with `local-cluster[2,1,1024]`. `config` overrides any setting.
    Under `spark-submit` it gives the session that was asked for there, so one script serves a laptop and a cluster.
    """
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # distnn uses Arrow alone.
    settings = {} if is_submitted() and master is None else _prepare_local(master or f"local[{cores or '*'}]")
    builder = SparkSession.builder
    for key, value in {**settings, **(config or {})}.items():
        builder = builder.config(key, value)
    return builder.getOrCreate()


def is_submitted() -> bool:
    """Returns whether `spark-submit` started this program."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def _prepare_local(master: str) -> dict[str, str]:
    check_java()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    quiet = f"-Dlog4j2.configurationFile={Path(__file__).with_name('log4j2.properties').resolve().as_uri()}"
    return {**_SETTINGS, "spark.master": master, "spark.driver.extraJavaOptions": quiet}


def check_java() -> None:
    """Raises a short error, in place of py4j's trace, if Spark will find no Java that it can run on."""
    needed = 17 if int(pyspark.__version__.split(".")[0]) >= 4 else 8
    home = os.environ.get("JAVA_HOME")
    java = os.path.join(home, "bin", "java") if home else "java"
    try:
        banner = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
    except OSError:
        banner = ""
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    if not match or int(match[1]) < needed:
        found = f"Java {match[1]}" if match else "no Java"
        raise RuntimeError(
            f"Spark needs Java {needed} or later, but {f'JAVA_HOME ({home})' if home else 'the PATH'} has {found}: "
            "install a JDK (such as openjdk-17-jre-headless, or brew's openjdk@17) and set JAVA_HOME to it."
        )
