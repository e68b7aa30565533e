"""What an epoch's times say about the settings."""

from dataclasses import dataclass

from distnn.train.history import Record
from distnn.train.recipe import MIN_ROWS_PER_REPLICA, Plan

MIN_SECONDS_LEFT = 20.0  # A fit that is nearly over is not worth a warning.
_PEER_BYTES = 4 << 20  # From about this much a step, the driver is the bottleneck.


@dataclass(frozen=True)
class Resources:
    """What a fit runs on."""

    cores: int  # Those that it could have.
    tasks: int
    threads: int  # Of each task.
    exchange: str | None = None


def advise(record: Record, plan: Plan, resources: Resources, weight_bytes: int) -> dict[str, str]:
    """Changes that would clearly make the fit faster, by the setting that they concern."""
    if record["seconds"] * (plan.epochs - record["epoch"]) < MIN_SECONDS_LEFT:
        return {}
    advice = {}
    batch_size, replicas = plan.recipe.batch_size, plan.replicas
    rows = batch_size / replicas
    busy_cores = min(replicas, resources.tasks * resources.threads)
    data, exchange = record["data_s"] / record["seconds"], record["exchange_s"] / record["seconds"]
    driver_is_busy = resources.tasks >= 4 or (resources.tasks > 1 and resources.tasks * weight_bytes >= _PEER_BYTES)
    if exchange > 0.25 and resources.exchange == "driver" and driver_is_busy:
        advice["exchange"] = (
            f"Summing gradients on the driver takes {exchange:.0%} of the time. "
            "exchange='peer' spreads that work over the tasks, and gives the same bits."
        )
    if exchange > 0.4 and not advice:
        advice["batch_size"] = (
            f"Summing gradients takes {exchange:.0%} of the time, with {rows:.3g} rows a step for each replica. "
            f"batch_size={4 * batch_size} would sum a quarter as often."
        )
    fitting = plan.recipe.default_replicas(resources.cores)
    if replicas > busy_cores and (rows < MIN_ROWS_PER_REPLICA or (replicas % busy_cores and replicas < 2 * busy_cores)):
        advice["replicas"] = (
            f"{replicas} replicas take turns on {busy_cores} cores, with {rows:.3g} rows a step each. "
            f"replicas={busy_cores} would be faster."
        )
    elif fitting >= 2 * replicas and exchange < 0.1:
        advice["replicas"] = f"replicas={replicas} leaves most of {resources.cores} cores idle. Try replicas={fitting}."
    if data > 0.5:
        advice["transform"] = (
            f"Making batches takes {data:.0%} of the time. Decode or resize once, before the fit, "
            "what `transform` does alike in every epoch."
        )
    return advice
