"""What the user has asked of `distnn train`. Whatever is None is left to the stage."""

from dataclasses import dataclass
from typing import Any

from distnn import storage

_FOR_TABLES = ("label", "task", "features", "ignore", "categorical", "weight", "hidden")
_FOR_IMAGES = ("network", "image_size", "augment")


@dataclass(frozen=True)
class Choices:
    label: str | None
    task: str | None
    features: tuple[str, ...]
    ignore: tuple[str, ...]
    categorical: tuple[str, ...]
    weight: str | None
    balanced: bool
    validation: str | None
    patience: int | None
    epochs: int | None
    batch_size: int | None
    lr: float | None
    hidden: list[int] | None
    network: str | None
    image_size: int | None
    augment: bool
    seed: int
    replicas: int | None
    checkpoint_dir: str | None

    def check(self, is_table: bool) -> None:
        """An option that would have no effect is refused."""
        for name in _FOR_IMAGES if is_table else _FOR_TABLES:
            if getattr(self, name):
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {'a table' if is_table else 'images'}.")
        if self.patience and not self.validation:
            raise ValueError("--patience needs --validation, the data to watch.")

    def params(self) -> dict[str, Any]:
        params = {
            "classWeight": "balanced" if self.balanced else None,
            "patience": self.patience,
            "epochs": self.epochs,
            "batchSize": self.batch_size,
            "learningRate": self.lr,
            "hiddenLayers": self.hidden,
            "seed": self.seed,
            "replicas": self.replicas,
            "checkpointDir": self.checkpoint_dir and storage.absolute(self.checkpoint_dir),
        }
        return {name: value for name, value in params.items() if value is not None}
