"""Collects an object's details: state that code can read but that the object's main digest does not cover.

Details get a digest of their own, because the records in a store of format 1 are found by the main digests alone.
"""

import dataclasses
from contextlib import suppress
from typing import Any

from parallel_magics.transfer.attributes import (
    attributes_of,
    holds_users_data,
    is_cache_name,
    is_library_class,
    without_caches,
)
from parallel_magics.transfer.contents import Parts
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.kinds import dataframe_types, loaded
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.reducers import whole

_ADDRESSES = ("base_url", "_base_url", "api_base", "endpoint", "endpoint_url", "url", "host", "port", "model")


def details_of(obj: Any, parts: Parts, is_opaque: bool) -> list[Any]:
    """Return the state of an object that its main digest leaves out.

    `parts` are what that digest covers. `is_opaque` means that it covers only the object's type.
    """
    cls = type(obj)
    if isinstance(obj, loaded("rdkit.Chem.rdchem", "Mol")):
        return [sorted(obj.GetPropsAsDict(includePrivate=True, includeComputed=False).items()), *vars(obj).items()]
    if is_generator(obj) and is_users(cls):
        return [cls, *attributes_of(obj).items()]
    if parts.tag not in ("object", "class") and not is_opaque:
        is_array_or_frame = isinstance(obj, dataframe_types() + loaded("numpy", "ndarray"))
        return [*whole.own_attributes(obj).items()] if is_array_or_frame else []
    if isinstance(obj, type):
        fields = dataclasses.fields(obj) if is_users(obj) and dataclasses.is_dataclass(obj) else ()
        return [(each.name, dict(each.metadata)) for each in fields if each.metadata]
    if is_opaque:
        return [getattr(obj, "value", None)] if isinstance(obj, loaded("ipywidgets", "Widget")) else _address(obj)
    has_attributes = parts.tag == "object" and (is_users(cls) or type(list(parts.values)[3]) is list)
    if not has_attributes:  # reading them would create a `__dict__` on some objects, changing their pickle
        return []
    attributes = attributes_of(obj)
    found: list[Any] = [tuple(attributes)] if holds_users_data(cls) and len(attributes) > 1 else []
    if is_library_class(cls):
        found += [(name, each) for name, each in without_caches(cls, attributes).items() if is_cache_name(name)]
    return found


def _address(client: object) -> list[Any]:
    """Return the attributes that say what a client connects to, such as its URL, host or model.

    boto3 has them in `meta`. SQLAlchemy's URL is safe to include, since its text leaves out the password.
    """
    found = []
    for holder in (client, attributes_of(client).get("meta")):
        for name in _ADDRESSES:
            with suppress(Exception):
                if isinstance(value := getattr(holder, name), str | int) or "URL" in type(value).__name__:
                    found.append((name, str(value)))
    return found
