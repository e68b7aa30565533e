"""Einstein summation, as one `matmul` for each operand after the first."""

import math

from distnn.autodiff.field import DifferentiableField, Operand, ShapeError, as_field

_UNNAMED = [chr(code) for code in range(0x100, 0x120)]  # Labels for the axes that "..." stands for.


def einsum(equation: str, /, *operands: Operand) -> DifferentiableField:
    """Works like `torch.einsum`, from left to right. An operand may not have one label twice."""
    fields = list(map(as_field, operands[0] if isinstance(operands[0], list | tuple) else operands))
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for x, term in zip(fields, terms)]
    labels = [_spelled(term, count) for term, count in zip(terms, hidden)]
    if len(terms) != len(fields) or any(not x.ndim == len(own) == len(set(own)) for x, own in zip(fields, labels)):
        raise ShapeError(f"{equation!r} must give each axis of {[x.shape for x in fields]} a label of its own.")
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    output = _spelled(wanted, max(hidden))
    y, current = fields[0], labels[0]
    for place in range(1, len(fields)):
        y, current = _contracted(y, current, fields[place], labels[place], output + "".join(labels[place + 1 :]))
    y, current = _summed(y, current, output)
    return y.permute([current.index(label) for label in output])


def _spelled(term: str, hidden: int) -> str:
    return term.replace("...", "".join(_UNNAMED[:hidden][::-1]))


def _summed(x: DifferentiableField, labels: str, needed: str) -> tuple[DifferentiableField, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(axes) if axes else x, "".join(label for label in labels if label in needed)


def _contracted(
    a: DifferentiableField, left: str, b: DifferentiableField, right: str, needed: str
) -> tuple[DifferentiableField, str]:
    (a, left), (b, right) = _summed(a, left, needed + right), _summed(b, right, needed + left)
    stack, depth = (
        [each for each in left if each in right and (each in needed) == is_kept] for is_kept in (True, False)
    )
    rows, columns = [each for each in left if each not in right], [each for each in right if each not in left]

    def matrices(x: DifferentiableField, labels: str, first: list[str], second: list[str]) -> DifferentiableField:
        sizes = dict(zip(labels, x.shape))
        moved = x.permute([labels.index(label) for label in stack + first + second])
        return moved.reshape(
            *moved.shape[: len(stack)], *(math.prod(map(sizes.__getitem__, each)) for each in (first, second))
        )

    y = matrices(a, left, rows, depth) @ matrices(b, right, depth, columns)
    sizes = dict(zip(left + right, a.shape + b.shape))
    return y.reshape((*y.shape[:-2], *(sizes[label] for label in rows + columns))), "".join(stack + rows + columns)
