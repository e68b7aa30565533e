"""Which files of a folder are images, and of which class."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from distnn import storage

_EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}

logger = logging.getLogger("distnn")


class ImageFolder(NamedTuple):
    """The images' locations, in sorted order. Without class folders, `labels` and `classes` are empty."""

    locations: list[str]
    labels: list[int]
    classes: list[str]


def list_image_folder(folder: storage.Location, classes: Sequence[str] | None = None) -> ImageFolder:
    """The images in `folder/class/...`, labelled by their place in `classes` (default: the sorted subfolders)."""
    folder = storage.absolute(folder)
    paths = _image_paths(folder)
    locations = [storage.join(folder, str(path)) for path in paths]
    loose = [path for path in paths if len(path.parts) == 1]
    if len(loose) == len(paths) and classes is None:
        return ImageFolder(locations, [], [])
    if loose:
        raise ValueError(
            f"The image '{loose[0]}' lies in '{folder}' itself, so it has no class. Move it to a subfolder."
        )

    names = [_canonical(path.parts[0]) for path in paths]
    known = sorted(set(names)) if classes is None else [_canonical(name) for name in classes]
    if classes is None and {name.lower() for name in known} <= _SPLIT_NAMES:
        raise ValueError(
            f"'{folder}' holds {known}, which look like splits, not classes. Pass one of them, such as "
            f"'{storage.join(folder, known[-1])}', or classes={known} if they are classes."
        )
    labels = {name: label for label, name in enumerate(known)}
    if len(labels) != len(known):
        raise ValueError(f"classes must not repeat a name, but it is {known}.")
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"'{folder}' has the class folders {unknown}, which are not in classes={known}.")
    return ImageFolder(locations, [labels[name] for name in names], known)


def _image_paths(folder: str) -> list[PurePosixPath]:
    if not storage.is_folder(folder):
        raise FileNotFoundError(f"'{folder}' is not a folder.")
    paths = [PurePosixPath(name) for name in storage.list_files(folder, recursive=True)]
    visible = [path for path in paths if not any(map(_is_hidden, path.parts))]
    images = [path for path in visible if path.suffix.lower() in _EXTENSIONS]
    if not images:
        raise ValueError(f"'{folder}' holds no images: none of its {len(paths)} files ends in {sorted(_EXTENSIONS)}.")
    if others := [path for path in visible if path.suffix.lower() not in _EXTENSIONS]:
        logger.warning(
            "Left out %d files in '%s' that are not named as images, such as '%s'.", len(others), folder, others[0]
        )
    return images


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters.
