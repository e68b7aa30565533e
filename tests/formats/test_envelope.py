"""A new stored format, built on the envelope alone."""

import io
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from distnn.formats.envelope import DamagedError, Format, loading

INDEX = Format("search index", version=2, description_key="distnn.index", checksum_key="distnn.checksum")
VECTORS = np.arange(6, dtype=">f4").reshape(2, 3).T


def read(content):
    return INDEX.read(io.BytesIO(content))


@pytest.mark.parametrize("version", [1, 2])
def test_this_version_and_earlier_ones_are_read(version):
    content = replace(INDEX, version=version).to_bytes({"metric": "cosine"}, {"vectors": VECTORS})
    description, arrays = read(content)
    assert description == {"version": version, "metric": "cosine"}
    for found in arrays, safetensors.numpy.load(content):
        np.testing.assert_array_equal(found["vectors"], VECTORS)


@pytest.mark.parametrize("dtype", [b'"F16" ', b'"BF16"'])
def test_a_later_version_is_not_taken_for_damage_whatever_its_arrays(dtype):
    content = replace(INDEX, version=3).to_bytes({}, {"half": np.ones(2, np.float16)})
    header = content[8:-4].replace(b'"F16"', dtype)
    with pytest.raises(ValueError, match=r"version 3, .* up to 2\. Upgrade") as caught:
        read(len(header).to_bytes(8, "little") + header + content[-4:])
    assert not isinstance(caught.value, DamagedError)


def test_a_changed_version_or_another_format_is_damage():
    with pytest.raises(DamagedError, match="checksum"):
        read(INDEX.to_bytes({}, {}).replace(b":2}", b":3}"))
    with pytest.raises(DamagedError, match="not a search index"):
        read(replace(INDEX, description_key="other").to_bytes({}, {}))


def test_a_header_that_could_not_be_read_is_not_written():
    with pytest.raises(ValueError, match=r"search index's description takes .* limit is 200"):
        replace(INDEX, max_header_bytes=200).to_bytes({"ids": list(range(100))}, {})


def test_a_missing_entry_names_the_file():
    with pytest.raises(ValueError, match=r"Cannot load 'a/b', as .*KeyError: 'metric'"), loading("a/b"):
        read(INDEX.to_bytes({}, {}))[0]["metric"]
