import pytest
from click.testing import CliRunner

from distnn.cli import main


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
