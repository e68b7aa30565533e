"""What a fit reads from Spark's state and settings. It changes none of them."""

import re
import sys

from pyspark import SparkContext

from distnn.exchange import ChannelError, Credentials, Listener

_ENCRYPTION = ("spark.network.crypto.enabled", "spark.authenticate.enableSaslEncryption", "spark.ssl.rpc.enabled")


def slots(context: SparkContext) -> int:
    """How many tasks the executors that are there now can run at once. `defaultParallelism` counts something else."""
    core = context._jsc.sc()
    return core.maxNumConcurrentTasks(core.resourceProfileManager().defaultResourceProfile())


def task_cpus(context: SparkContext) -> int:
    return max(1, int(float(context.getConf().get("spark.task.cpus", "1"))))


def is_local(context: SparkContext) -> bool:
    return context.master.partition("[")[0] == "local"


def cores(context: SparkContext) -> int:
    """The cores that the cluster can give, with those of executors that it has been asked for but has not started."""
    settings = dict(context.getConf().getAll())
    registered = slots(context) * task_cpus(context)
    if is_local(context):
        return registered
    per_executor = int(settings.get("spark.executor.cores", 1))
    if _is_on(settings, "spark.dynamicAllocation.enabled"):
        most = int(settings.get("spark.dynamicAllocation.maxExecutors", sys.maxsize)) * per_executor
        asked = min(most, int(settings.get("spark.cores.max", most)))
    elif test_cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", context.master):
        asked = int(test_cluster[1]) * int(test_cluster[2])
    else:
        asked = int(settings.get("spark.cores.max", int(settings.get("spark.executor.instances", 0)) * per_executor))
    return max(registered, asked) or context.defaultParallelism


def is_busy(context: SparkContext) -> bool:
    """Whether any task of this application is running."""
    return any(executor.numRunningTasks() for executor in context._jsc.sc().statusTracker().getExecutorInfos())


def result_limit_bytes(context: SparkContext) -> int:
    limit = context._jsc.sc().getConf().getSizeAsBytes("spark.driver.maxResultSize", "1g")
    return limit or sys.maxsize


def listen(context: SparkContext, port: int, timeout_s: float) -> tuple[Listener, Credentials]:
    """A port where Spark's own driver listens, with a new secret, and encrypted if Spark's traffic is."""
    settings = dict(context.getConf().getAll())
    credentials = Credentials.create(tls=any(_is_on(settings, name) for name in _ENCRYPTION))
    host, bind_host = settings["spark.driver.host"], settings.get("spark.driver.bindAddress")
    try:
        return Listener(credentials, host, port, bind_host, timeout_s), credentials
    except ChannelError as error:
        raise ConnectionError(
            f"{error} Pass another port= (0 takes any that is free), or check spark.driver.bindAddress."
        ) from None


def _is_on(settings: dict[str, str], name: str) -> bool:
    return settings.get(name, "false").strip().lower() == "true"
