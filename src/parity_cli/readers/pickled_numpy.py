"""Stand-ins for the numpy classes in a .pt file, so that its arrays are read without numpy's own unpickling."""

from typing import Any

import numpy as np


class PickledDtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class PickledArray:
    """`value` is an array of numbers, or a list of strings or other objects."""

    value: Any = None

    def __init__(self, *placeholders: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, by_column, data = state
        if isinstance(data, list):
            self.value = data
        else:
            array = np.frombuffer(data, dtype.code).reshape(shape, order="F" if by_column else "C")
            self.value = array if array.ndim and array.dtype.kind in "biuf" else array.tolist()


def _scalar(dtype: PickledDtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.code).item()


ALLOWED_GLOBALS: list[Any] = [
    (PickledDtype, "numpy.dtype"),
    (PickledArray, "numpy.ndarray"),
    (PickledArray, "numpy._core.multiarray._reconstruct"),
    (PickledArray, "numpy.core.multiarray._reconstruct"),
    (_scalar, "numpy._core.multiarray.scalar"),
    (_scalar, "numpy.core.multiarray.scalar"),
]
