"""The dtypes that kernels compute on, and the rules for promoting them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = NDArray[Any]

UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

SUMMABLE = frozenset({FLOAT16, BFLOAT16, FLOAT32, FLOAT64})


def wide_float(dtype: DType) -> DType:
    """The dtype in which values of ``dtype`` are weighted and summed."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def signed(dtype: DType) -> DType:
    """An integer dtype that holds the ids of ``dtype`` and also -1."""
    return INT64 if dtype.kind == "u" else dtype
