"""All that touches the private parts of a library's loaders. Each adapter has the same functions for a loader."""

from typing import Any

from parallel_magics.loaders.adapters import fastai_, torch_


def adapter_of(loader: object) -> Any:
    """None for what is no loader."""
    return next((adapter for adapter in (fastai_, torch_) if adapter.owns(loader)), None)
