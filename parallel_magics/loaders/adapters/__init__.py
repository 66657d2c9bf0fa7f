"""All code that touches the private parts of torch's and fastai's loaders. The adapters share one interface."""

from typing import Any

from parallel_magics.loaders.adapters import fastai_, torch_


def adapter_of(loader: object) -> Any:
    """Return the adapter module for a loader, or None if the object is not a loader."""
    return next((adapter for adapter in (fastai_, torch_) if adapter.owns(loader)), None)
