"""The tasks that scikit-learn gives joblib."""

from typing import Any

Task = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _is_torchs(category: object) -> bool:
    return getattr(category, "__module__", "").startswith("torch.")


def lightened(task: Task) -> Task:
    """The same work, without two things that would only hinder a worker.

    A filter for a warning of torch's would make it import torch. A tree of callbacks that has none in it grows in
    each fit, which would count as a lost change.
    """
    function, arguments, keywords = task
    if not type(function).__module__.startswith("sklearn."):
        return task
    if filters := getattr(function, "warning_filters", None):
        function.warning_filters = [each for each in filters if not _is_torchs(each[2])]
    if getattr(keywords.get("callback_ctx"), "_callbacks", None) == []:
        keywords = keywords | {"callback_ctx": None}
    return function, arguments, keywords
