import os

import pytest
import torch

import distnn

pytest_plugins = ["tests.sessions"]

# An S3 client must never look for credentials anywhere but in the test that starts it.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    """A test's initial weights do not depend on which tests ran before it."""
    distnn.manual_seed(0)
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: run scripts/test --all"))
