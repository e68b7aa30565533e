import re
from pathlib import Path

import pytest

from distnn.spark.session import check_java, local_session


def install_java(home, banner):
    java = home / "bin" / "java"
    java.parent.mkdir()
    java.write_text(f"#!/bin/sh\necho '{banner}' >&2\n")
    java.chmod(0o755)


@pytest.mark.parametrize(("banner", "found"), [(None, "no Java"), ('java version "1.7.0_80"', "Java 7")])
def test_missing_or_old_java_is_one_sentence(tmp_path, monkeypatch, banner, found):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    if banner:
        install_java(tmp_path, banner)
    with pytest.raises(RuntimeError, match=rf"^Spark needs Java \d+ or later, but JAVA_HOME .* has {found}: install"):
        local_session()


def test_java_is_looked_for_on_the_path(tmp_path, monkeypatch):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(RuntimeError, match="the PATH has no Java"):
        check_java()
    install_java(tmp_path, 'Picked up JAVA_TOOL_OPTIONS: -Xss1m\nopenjdk version "21" 2023-09-19')
    check_java()


def test_the_session_is_quiet_and_on_loopback(spark):
    assert spark.conf.get("spark.driver.bindAddress") == "127.0.0.1" and spark.sparkContext.uiWebUrl is None
    assert spark._jvm.org.apache.logging.log4j.LogManager.getRootLogger().getLevel().toString() == "ERROR"


@pytest.mark.slow
def test_the_manuals_way_to_test_a_job(spark):
    page = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    names["test_it_learns"](spark)
