import pytest
from click.testing import CliRunner

from distnn.cli import main
from tests.cli.people import QUICK, TRAIN


@pytest.fixture
def distnn(spark, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), prog_name="distnn", catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        if not fails:
            return result.output
        *_, error = result.output.splitlines()
        assert error.startswith("Error: ") and "Traceback" not in result.output, result.output
        return error

    return run


@pytest.fixture(scope="session")
def model(sessions, tmp_path_factory):
    sessions.get()
    folder = tmp_path_factory.mktemp("trained")
    TRAIN.to_csv(folder / "train.csv", index=False)
    options = "--label", "Income", "--ignore", "id,score", "--na", "-999", "--out", folder / "model", *QUICK
    result = CliRunner().invoke(main, ["train", str(folder / "train.csv"), *map(str, options)], catch_exceptions=False)
    assert result.exit_code == 0 and "Reading as numbers: 'net.pay'." in result.output, result.output
    return folder / "model"
