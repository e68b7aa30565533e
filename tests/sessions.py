"""Real Spark sessions, on loopback.

A process has one session at a time. It is kept from test to test, and replaced only when a test wants another kind.
"""

import os
from pathlib import Path

import pytest

from distnn.spark.session import local_session

CLUSTER = "local-cluster[2,1,1024]"


class Sessions:
    def __init__(self, scratch):
        self._defaults = {"spark.local.dir": str(scratch)}
        self._spark = None
        self._kind = None

    def get(self, master="local[2]", config=None):
        kind = (master, dict(config or {}))
        if kind != self._kind or self._spark.sparkContext._jsc is None:
            self.stop()
            self._spark, self._kind = local_session(master=master, config={**self._defaults, **kind[1]}), kind
        return self._spark

    def stop(self):
        """End the session, as a test must if it has left it damaged."""
        if self._spark is not None:
            system = self._spark._jvm.System
            self._spark.stop()
            for key in self._kind[1]:  # The JVM outlives a session, and remembers its first one's settings.
                system.clearProperty(key)
        self._spark = self._kind = None


@pytest.fixture(scope="session")
def sessions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Workers import the test modules, for the layers and functions that those define.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        sessions = Sessions(tmp_path_factory.mktemp("spark"))
        yield sessions
        sessions.stop()


@pytest.fixture
def spark(sessions):
    """local[2]."""
    return sessions.get()


@pytest.fixture
def cluster(sessions):
    """Two executor processes of one core each."""
    return sessions.get(CLUSTER)


@pytest.fixture
def start_spark(sessions):
    """`start_spark(master, config=None)` gives that kind of session, and ends any other."""
    return sessions.get


def pytest_collection_modifyitems(items):
    """Run the tests that share a session together."""
    items.sort(key=lambda item: [name in getattr(item, "fixturenames", ()) for name in ("start_spark", "cluster")])
