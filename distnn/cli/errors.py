"""A mistake as one line, wherever it was noticed: in the arguments, on the driver, in a task or in the JVM."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import click

_MISTAKES = (ValueError, TypeError, OSError, ImportError, RuntimeError, FloatingPointError, MemoryError)
_MAX_CHARACTERS = 1000


class OneLineGroup(click.Group):
    """click prints the usage above a mistake in the arguments, and Python a trace above any other."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _one_line(ctx):
            return super().parse_args(ctx, args or ["--help"])

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line(ctx):
            return super().invoke(ctx)


@contextlib.contextmanager
def _one_line(ctx: click.Context) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        advice = f"See '{(error.ctx or ctx).command_path} --help'."
        raise click.UsageError(f"{' '.join(error.format_message().split())} {advice}") from None
    except (click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        from_spark = type(error).__module__.startswith(("pyspark", "py4j"))
        if ctx.meta.get("debug") or not (from_spark or isinstance(error, _MISTAKES)):
            raise
        raise click.ClickException(summarize(error, from_spark)) from None


def summarize(error: Exception, from_spark: bool) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename!r}" if error.filename else error.strerror
    elif from_spark or "Traceback (most recent call last)" in text:
        in_python = re.findall(r"^(?:distnn[\w.]*\.)?\w+Error: (.+)", text, re.MULTILINE)
        in_java = re.findall(r"^(?:Caused by)?: [\w.$]+: (.+)", text, re.MULTILINE)
        text = (in_python or in_java or text.strip().splitlines()[:1] or [repr(error)])[-1]
    line = "".join(character if character.isprintable() else " " for character in " ".join(text.split()))
    return line if len(line) <= _MAX_CHARACTERS else f"{line[:_MAX_CHARACTERS]}... (--debug shows the rest)"
