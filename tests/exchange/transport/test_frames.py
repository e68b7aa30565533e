import io
import json
import random
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distnn.exchange.transport import frames


def decode(data):
    stream = io.BytesIO(data)

    def fill(*buffers):
        for view in map(memoryview, buffers):
            if view.nbytes and stream.readinto(view.cast("B")) < view.nbytes:
                raise EOFError

    return frames.decode(fill)


def framed(text):
    return struct.pack("<I", len(text)) + text


def outcome(data):
    """Anything but these three is a fault of the parser."""
    try:
        message, arrays = decode(data)
    except ValueError:
        return "refused"
    except EOFError:
        return "short"
    assert isinstance(message, dict) and sum(array.nbytes for array in arrays.values()) <= len(data)
    return "read"


def test_the_format_is_fixed():
    data = b'\x1f\0\0\0[{"a": 1}, [["b", "<i2", [2]]]]\x01\0\xfe\xff'
    assert b"".join(frames.encode({"a": 1}, {"b": np.array([1, -2], np.int16)})) == data
    assert decode(data).arrays["b"].tolist() == [1, -2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"[" * 100_000, "nested too deeply"),
        (b"\xff\xff", "decode"),
        (b'"ab"', "does not hold a message"),
        (b'[{}, [["a", "|O", [1]]]]', "numeric dtype"),
        (b'[{}, [["a", "<f4", [-1]]]]', "shape"),
        (b'[{}, [["a", "<f4", [true]]]]', "shape"),
        (b'[{}, [["a", "<f4", [1000000, 1000000]]]]', "the limit is"),
        (b'[{}, [["a", "<f4", []], ["a", "<f4", []]]]', "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        decode(framed(text))


def test_damaged_frames():
    rng = random.Random(0)
    whole = b"".join(frames.encode({"kind": "x", "n": [1.5]}, {"a": np.ones((2, 3), np.float32), "b": np.arange(4)}))
    outcomes = set()
    for _ in range(3000):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 5])] = [rng.choice([rng.randrange(256), *b'019-e[]{}",'])]
        outcomes.add(outcome(bytes(data)))
    assert outcomes == {"refused", "short", "read"}


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=2),
    max_leaves=5,
)
sides = st.lists(st.sampled_from([0, 1, 3, 2**20, 2**37, 2**64]), max_size=40)
entries = st.tuples(st.text(max_size=1) | anything, st.sampled_from(["<f4", "|b1", ">f4", "V9"]), sides | anything)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.tuples(st.just({}), st.lists(entries | anything, max_size=3)) | anything)
def test_well_formed_json_of_any_structure(value):
    assert outcome(framed(json.dumps(value).encode()) + bytes(64)) in ("refused", "short", "read")
