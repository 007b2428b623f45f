"""The plain data that passes between the parts: its type names."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Any]  # arrays or tensors by name; core/batch.py describes their shapes
Metrics = dict[str, float]  # values for the log, by column
State = dict[str, Any]  # nested dicts and lists of arrays and JSON values, as a checkpoint stores
