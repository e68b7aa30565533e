"""The server that forks the tasks imports this, so that each starts with its modules and kernels loaded."""

import tests.cluster.processes  # noqa: F401
from tests.train.helpers import rows, trained

trained(rows(), 1, rows(), progress=False)
