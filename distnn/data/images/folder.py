"""Lists the images in a folder, and finds the class of each."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from distnn import storage

_EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_UNREAD_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".exr", ".tga", ".dng", ".cr2", ".nef", ".arw"}
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_TRAINING_NAMES = ("train", "training", "Train", "Training")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}

logger = logging.getLogger("distnn")


class ImageFolder(NamedTuple):
    """Holds the images' locations, in sorted order. Without class folders, `labels` and `classes` are empty.

    `settled` is True if the classes are known to have the numbers that they have in training.
    """

    locations: list[str]
    labels: list[int]
    classes: list[str]
    settled: bool = False


def list_image_folder(
    folder: storage.Location, classes: Sequence[str] | None = None, skip_unread: bool = False
) -> ImageFolder:
    """Lists the images in `folder/class/...`, labelled by their place in `classes`.

    By default these are the sorted subfolders. Those of a test folder follow the folder `train` that lies beside it.
    """
    folder = storage.absolute(folder)
    paths = _image_paths(folder, skip_unread)
    locations = [storage.join(folder, str(path)) for path in paths]
    loose = [path for path in paths if len(path.parts) == 1]
    if len(loose) == len(paths) and classes is None:
        return ImageFolder(locations, [], [])
    if loose:
        raise ValueError(
            f"The image '{loose[0]}' lies in '{folder}' itself, so it has no class. Move it to a subfolder."
        )

    names = [_canonical(path.parts[0]) for path in paths]
    own = sorted(set(names))
    if classes is None and {name.lower() for name in own} <= _SPLIT_NAMES:
        raise ValueError(
            f"'{folder}' holds {own}, which look like splits, not classes. Pass one of them, such as "
            f"'{storage.join(folder, own[-1])}', or classes={own} if they are classes."
        )
    settled = _training_classes(folder, own) if classes is None else [_canonical(name) for name in classes]
    known = own if classes is None and not settled else settled
    labels = {name: label for label, name in enumerate(known)}
    if len(labels) != len(known):
        raise ValueError(f"classes must not repeat a name, but it is {known}.")
    if unknown := sorted(set(own) - set(known)):
        raise ValueError(f"'{folder}' has the class folders {unknown}, which are not in classes={known}.")
    return ImageFolder(locations, [labels[name] for name in names], known, bool(settled))


def _training_classes(folder: str, own: list[str]) -> list[str]:
    """Returns the classes of the training folder beside this split, then this one's others, or [] without one."""
    parent, name = storage.split(folder)
    if name in _TRAINING_NAMES:
        return own
    for sibling in _TRAINING_NAMES if name.lower() in _SPLIT_NAMES else ():
        if storage.is_folder(training := storage.join(parent, sibling)):
            images = [path for path in _visible_paths(training) if path.suffix.lower() in _EXTENSIONS]
            known = sorted({_canonical(path.parts[0]) for path in images if len(path.parts) > 1})
            return list(dict.fromkeys(known + own)) if set(known) & set(own) else []
    return []


def _image_paths(folder: str, skip_unread: bool) -> list[PurePosixPath]:
    if not storage.is_folder(folder):
        raise FileNotFoundError(f"'{folder}' is not a folder.")
    paths = _visible_paths(folder)
    images = [path for path in paths if path.suffix.lower() in _EXTENSIONS]
    if not images:
        raise ValueError(f"'{folder}' holds no images: none of its {len(paths)} files ends in {sorted(_EXTENSIONS)}.")
    if others := [path for path in paths if path.suffix.lower() not in _EXTENSIONS]:
        stems = {path.with_suffix("") for path in images}  # A camera saves a raw file beside each JPEG.
        unread = [
            path for path in others if path.suffix.lower() in _UNREAD_IMAGES and path.with_suffix("") not in stems
        ]
        if unread and not skip_unread:
            raise ValueError(
                f"'{folder}' holds {len(unread)} images in formats that are not read, such as '{unread[0]}'. "
                "Convert them to JPEG or PNG, or remove them."
            )
        logger.warning(
            "Left out %d files in '%s' that are not named as images, such as '%s'.", len(others), folder, others[0]
        )
    return images


def _visible_paths(folder: str) -> list[PurePosixPath]:
    paths = map(PurePosixPath, storage.list_files(folder, recursive=True))
    return [path for path in paths if not any(map(_is_hidden, path.parts))]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def _canonical(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters.
