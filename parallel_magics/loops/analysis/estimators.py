"""Recognises scikit-learn's estimators, whose `fit` usually discards the result of the previous fit."""

import ast
from typing import Any

from parallel_magics.loops.analysis.usage import index_of
from parallel_magics.transfer.generators import is_generator
from parallel_magics.transfer.kinds import loaded
from parallel_magics.transfer.origin import is_users
from parallel_magics.transfer.tracking.changes import Watch

FITS = frozenset({"fit", "fit_transform", "fit_predict"})
CHANGES = FITS | {"partial_fit", "set_params"}


def is_estimator(obj: object) -> bool:
    """Return whether `obj` is a library's estimator, and not one of the user's, which may keep state between fits."""
    return isinstance(obj, loaded("sklearn.base", "BaseEstimator")) and not is_users(type(obj))


def parts_of(estimator: Any) -> dict[str, Any]:
    """Return the estimator (under the key "") and the estimators inside it, by their parameters' names.

    A pipeline keeps what it has learnt in those, so they are needed to save its state or to copy a fit back to it.
    """
    kind = loaded("sklearn.base", "BaseEstimator")
    return {"": estimator} | {key: each for key, each in estimator.get_params().items() if isinstance(each, kind)}


def forgets(estimator: Any) -> bool:
    """Return whether a fit depends only on its data and the parameters, so that an unfitted copy gives the same.

    If so, each item can be given its own copy to fit in a worker.
    """
    parameters = estimator.get_params()
    for key, value in parameters.items():
        is_prefit = (key.endswith("prefit") and value is True) or (isinstance(value, str) and value == "prefit")
        if is_prefit or (key.endswith("warm_start") and value):
            return False
    inside = Watch().add(parameters.values()).objects()
    return not any(is_generator(each) or is_users(type(each)) for each in inside)


def method_called(node: ast.AST) -> tuple[str, str]:
    """Return the variable and the method of a call like `model.fit(...)`, or else two empty strings.

    The prologue's planner uses it to spot calls of `fit` and `set_params`.
    """
    match node:
        case ast.Call(ast.Attribute(ast.Name(name), method)):
            return name, method
    return "", ""


def begins_by_fitting(statement: ast.stmt, name: str) -> bool:
    """Return whether the first thing that the statement does with the variable is to fit it.

    Such a statement does not need an earlier iteration's fit, so it can run in a worker on a copy of the estimator.
    """
    index = index_of(statement)
    first = min(index.mentions[name], key=lambda use: (use.lineno, use.col_offset), default=None)
    if first is None or getattr(index.parents[first], "attr", None) not in FITS:
        return False
    if any(
        index.parents[index.parents[first]] in index.ancestors(use) for use in index.mentions[name] if use is not first
    ):
        return False  # as in `coef_init=model.coef_`
    innermost, *outer = [each for each in index.ancestors(first) if isinstance(each, ast.stmt)]
    is_simple = isinstance(innermost, ast.Expr | ast.Assign | ast.AugAssign)
    return is_simple and all(isinstance(each, ast.For | ast.With) for each in outer)
