"""The Spark session of one command."""

import logging

import click
from pyspark import SparkContext
from pyspark.sql import SparkSession

from distnn.spark.session import is_submitted, local_session

_SQL_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",  # A file means the same on every machine.
    "spark.sql.legacy.javaCharsets": "true",  # Spark 4 otherwise refuses cp1252.
    "spark.sql.caseSensitive": "true",  # Spark would otherwise keep only one of the JSON keys Age and age.
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",  # The folder shop=007 is not shop 7.
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # Spark's default does not say that a time is in UTC.
}


def start_spark() -> SparkSession:
    """Returns a session with the command's settings. Spark stops with the command, unless it was running before."""
    ctx = click.get_current_context()
    conf, running = ctx.meta.get("conf", {}), SparkContext._active_spark_context is not None
    shared = local_session(ctx.meta.get("cores"), config={} if running else conf)
    if not running:
        ctx.call_on_close(shared.stop)
    if not running and not is_submitted():  # A cluster's log is its owner's to set.
        shared.sparkContext.setLogLevel("WARN" if ctx.meta.get("debug") else "OFF")  # Its errors come with traces.
        for name in "DataFrameQueryContextLogger", "SQLQueryContextLogger":
            logging.getLogger(name).disabled = not ctx.meta.get("debug")
    spark = shared.newSession()
    for key, value in _SQL_SETTINGS.items():
        spark.conf.set(key, conf.get(key, value))
    activate = spark._jsparkSession.setActiveSession  # Spark 3 infers a schema with the active session's settings.
    activate(spark._jsparkSession)
    ctx.call_on_close(lambda: activate(shared._jsparkSession))
    return spark
