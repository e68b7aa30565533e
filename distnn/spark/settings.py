"""Reads the cluster's size and Spark's settings for a fit, and changes none of them."""

import re
import sys
from typing import Any

from pyspark import SparkContext

from distnn.exchange import ChannelError, Credentials, Listener

_TLS = "spark.distnn.tls.enabled"


def slots(context: SparkContext) -> int:
    """Returns how many tasks the present executors can run at once, which `defaultParallelism` does not tell."""
    core = context._jsc.sc()
    return core.maxNumConcurrentTasks(core.resourceProfileManager().defaultResourceProfile())


def task_cpus(context: SparkContext) -> int:
    return max(1, int(float(_setting(context, "spark.task.cpus", 1))))


def is_local(context: SparkContext) -> bool:
    return str(context.master).partition("[")[0] == "local"


def cores(context: SparkContext) -> int:
    """Returns the cluster's cores, including those of executors that are requested but have not started."""
    registered = slots(context) * task_cpus(context)
    if is_local(context):
        return registered
    per_executor = int(_setting(context, "spark.executor.cores", 1))
    if _is_on(context, "spark.dynamicAllocation.enabled"):
        most = int(_setting(context, "spark.dynamicAllocation.maxExecutors", sys.maxsize)) * per_executor
        asked = min(most, int(_setting(context, "spark.cores.max", most)))
    elif test_cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", str(context.master)):
        asked = int(test_cluster[1]) * int(test_cluster[2])
    else:
        asked = int(
            _setting(context, "spark.cores.max", int(_setting(context, "spark.executor.instances", 0)) * per_executor)
        )
    return max(registered, asked) or context.defaultParallelism


def is_stopped(context: SparkContext) -> bool:
    return context._jsc is None or context._jsc.sc().isStopped()


def is_busy(context: SparkContext) -> bool:
    """Returns whether any task of this application is running."""
    return any(executor.numRunningTasks() for executor in context._jsc.sc().statusTracker().getExecutorInfos())


def result_limit_bytes(context: SparkContext) -> int:
    limit = context._jsc.sc().getConf().getSizeAsBytes("spark.driver.maxResultSize", "1g")
    return limit or sys.maxsize


def listen(context: SparkContext, port: int, timeout_s: float) -> tuple[Listener, Credentials]:
    """Opens a port on the driver's address, with a new secret. Connections between hosts use TLS.

    Local mode has only one host, so it needs no certificate.
    """
    credentials = Credentials.create(tls=_setting(context, _TLS, str(not is_local(context))).strip().lower() != "false")
    host, bind_host = _setting(context, "spark.driver.host"), _setting(context, "spark.driver.bindAddress")
    try:
        return Listener(credentials, host, port, bind_host, timeout_s), credentials
    except ChannelError as error:
        raise ConnectionError(
            f"{error} Pass another port= (0 takes any that is free), or check spark.driver.bindAddress."
        ) from None


def _setting(context: SparkContext, name: str, default: Any = None) -> Any:
    value = context._conf.get(name)  # `getConf` would copy every setting, with several calls to the JVM for each.
    return default if value is None else value


def _is_on(context: SparkContext, name: str) -> bool:
    return _setting(context, name, "false").strip().lower() == "true"
