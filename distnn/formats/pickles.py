"""Unpickles objects that a program serialised for itself. Model files are never pickles."""

import io
import pickle
from typing import Any, BinaryIO


def deserialize(source: bytes | bytearray | memoryview | BinaryIO) -> Any:
    """Returns one object from pickle's or cloudpickle's bytes, or from a stream, which is then closed.

    Unpickling runs code, so give it only data that you trust.
    """
    stream = io.BytesIO(source) if isinstance(source, bytes | bytearray | memoryview) else source
    if not hasattr(stream, "read"):
        raise TypeError(f"deserialize takes bytes or a binary stream, but got {type(source).__name__}.")
    with stream:
        try:
            return pickle.load(stream)
        except (ImportError, AttributeError) as error:
            raise ValueError(f"The data needs a class that cannot be found here: {error}.") from error
        except (pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"The data is corrupt, or is not a pickle: {error}.") from error
