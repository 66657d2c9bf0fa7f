"""Support for scikit-learn's estimators, and for the tasks that it gives joblib."""

from typing import Any

from parallel_magics.transfer.kinds import loaded

Task = tuple[Any, tuple[Any, ...], dict[str, Any]]


VOLATILE_ATTRIBUTES = frozenset(
    {"_stop_words_id", "_callback_fit_ctx"}
)  # volatile attributes: an address, a random number


def tree_types() -> tuple[Any, ...]:
    """Return the classes of neighbour search trees, which never change except for their query counters."""
    return loaded("sklearn.neighbors", "KDTree", "BallTree")


def tree_content(tree: Any) -> list[Any]:
    """Return a search tree's state without its integers, which include the query counters.

    `--keep` digests this, so that querying a tree does not make the kept results look out of date.
    """
    return [part for part in tree.__getstate__() if type(part) is not int]


def without_timings(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of a fitted hyperparameter search without its timings. Leave any others as they are.

    `--keep` digests these, and the timings would make the same search look different after each fit.
    """
    if not isinstance(results := attributes.get("cv_results_"), dict):
        return attributes
    return attributes | {"refit_time_": None, "cv_results_": {k: v for k, v in results.items() if "_time" not in k}}


def _is_slow_to_import(category: object) -> bool:
    return getattr(category, "__module__", "").startswith(("torch.", "IPython."))


def lightened(task: Task) -> Task:
    """Return a joblib task without two things that would only hinder a worker.

    A filter for a torch or IPython warning would make the worker import that library. A callback context with no
    callbacks grows in each fit, which would be reported as a lost change.
    """
    function, arguments, keywords = task
    if not type(function).__module__.startswith("sklearn."):
        return task
    if filters := getattr(function, "warning_filters", None):
        function.warning_filters = [each for each in filters if not _is_slow_to_import(each[2])]
    if getattr(keywords.get("callback_ctx"), "_callbacks", None) == []:
        keywords = keywords | {"callback_ctx": None}
    return function, arguments, keywords


def run_task(task: Task) -> Any:
    """Make the call that joblib was given. Workers import this module for it, which is far quicker than `loops`."""
    function, arguments, keywords = task
    return function(*arguments, **keywords)
