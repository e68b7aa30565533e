"""Runs each page's Python and shell blocks in order, in a folder that looks like a clone.

A comment on the line before a block leaves it out: `<!-- not run: REASON -->`, or `<!-- run by tests/FILE -->`.
"""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.data.images.files import encode, random_bytes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "examples" / "README.md"]
BLOCK = re.compile(r"^(?:<!-- (not run: |run by )(.*) -->\n)?```(python|sh|bash)\n((?s:.*?))^```", re.MULTILINE)


def photos(*folders):
    for seed, name in enumerate(f"{folder}/{kind}/{i}.jpg" for folder in folders for kind in "ab" for i in range(5)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(encode(random_bytes(40, 50, 3, seed=seed), "JPEG"))


def for_images():
    photos("photos/train", "photos/test")
    for packed in (ROOT / "examples" / "fashion-mnist").glob("train-*.gz"):
        Path(packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))


# What a page takes the reader to have.
GIVEN = {"images.md": for_images, "pretrained.md": lambda: photos("my-images")}


def runnable(page):
    return [(kind, code) for excuse, _, kind, code in BLOCK.findall(page.read_text(encoding="utf-8")) if not excuse]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=str(page.relative_to(ROOT)), marks=[] if page == PAGES[0] else pytest.mark.slow)
        for page in PAGES
        if runnable(page)
    ],
)
def test_the_code_runs(page, spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    GIVEN.get(page.name, lambda: None)()
    names = {"__name__": "__main__", "spark": spark}
    for kind, code in runnable(page):
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            subprocess.run(["bash", "-euc", code], check=True, env={**os.environ, "SPARK_LOCAL_IP": "127.0.0.1"})


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_what_a_page_points_to_exists(page):
    text = page.read_text(encoding="utf-8")
    assert all((ROOT / test).exists() for excuse, test, _, _ in BLOCK.findall(text) if excuse == "run by ")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
