"""Keeps the padding of ragged labels out of losses and metrics."""

from distnn.data.ragged_rows import LABEL_PADDING
from distnn.data.summary import Summary
from distnn.train.recipe import Recipe


def check_padded_labels(recipe: Recipe, summary: Summary) -> None:
    """The stock losses and metrics must skip the padding. A user's own are trusted to."""
    for column in summary.labels[:1]:
        for reader in (recipe.loss, *recipe.metrics) if column.is_padded else ():
            is_stock = getattr(reader, "is_stock", type(reader).__module__.startswith("distnn."))
            if is_stock and getattr(reader, "ignore_index", None) != LABEL_PADDING:
                raise ValueError(
                    f"{column.name} holds rows of {column.shortest} to {column.shape[0]} labels, so batches are padded "
                    f"with {LABEL_PADDING}, which {reader!r} would count. Keep the default ignore_index, or for "
                    f"numbers write your own that skips the labels equal to {LABEL_PADDING}."
                )
