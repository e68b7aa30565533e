"""From a table's raw columns, in Arrow, to a network's inputs: survey the rows, derive the encodings, apply them."""
