"""Names for the plain data that passes between the parts."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
State = dict[str, Any]  # nested dicts and lists of arrays and JSON values
