"""Which arrays of a netCDF or HDF5 file only say where and when the others were measured."""

import os
import re
from collections.abc import Mapping
from typing import Any

from matex_comm.readers.hdf5_names import names_labels

# The attributes in which the CF conventions have one variable name those that describe it.
_REFERENCES = (
    "bounds",
    "climatology",
    "coordinates",
    "grid_mapping",
    "cell_measures",
    "formula_terms",
)
_COORDINATE_UNITS = re.compile(r"\w+ since \d.*|degrees?_?(north|east|N|E)")


def find(attributes: Mapping[str, Mapping[str, Any]], dimensions: set[str]) -> set[str]:
    """The coordinates and their bounds, among the arrays that have these attributes."""
    found = set(dimensions)
    for name, own in attributes.items():
        found.update(word for key in _REFERENCES for word in _text(own, key).split())
        if "axis" in own or _COORDINATE_UNITS.fullmatch(_text(own, "units")):
            found.add(name)
    # Tools that cut a file down often lose the attribute that names the bounds.
    found |= {f"{name}_{end}" for name in found for end in ("bnds", "bounds")}
    # xarray stores a column of labels as a coordinate.
    return {name for name in found if not names_labels(name)}


def _text(attributes: Mapping[str, Any], key: str) -> str:
    value = attributes.get(key)
    return os.fsdecode(value) if isinstance(value, (str, bytes)) else ""
