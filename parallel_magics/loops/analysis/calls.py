"""The registry of what calls are known to do. It names libraries in strings, and imports none of them."""

import array
import enum
import functools
import operator
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_magics.loops.analysis import estimators
from parallel_magics.loops.analysis.facts import UNKNOWN
from parallel_magics.transfer.attributes import attributes_of
from parallel_magics.transfer.callees import Callees
from parallel_magics.transfer.kinds import is_value_type, loaded
from parallel_magics.transfer.names import Names, names_in
from parallel_magics.transfer.origin import is_users, module_dict, own_file


class Effect(enum.Flag):
    """Flags for what a call does.

    "First" and "second" are the call's positional arguments, and the receiver is a method's object.
    """

    CHANGES_RECEIVER = enum.auto()
    CHANGES_FIRST = enum.auto()
    CHANGES_SECOND = enum.auto()
    PURE = enum.auto()  # changes nothing, and takes no time worth moving to a worker
    QUICK = enum.auto()  # changes nothing, and takes about as long as a copy of its arguments
    HARMLESS = enum.auto()  # leaves its first argument as it was, although its result is dropped
    CONSUMES = enum.auto()  # reads any iterator that it is given to the end, at once
    READS_ALL_OF_FIRST = enum.auto()  # iterates over its first argument to the end
    READS_ALL_OF_SECOND = enum.auto()
    APPLIES = enum.auto()  # calls a function for each value, row, column or group
    GIVES_VIEW = enum.auto()  # returns a view of its receiver or first argument
    GIVES_ELEMENT = enum.auto()  # returns one element of a container
    GIVES_ELEMENTS = enum.auto()  # returns a container's elements in a new container
    GIVES_PAIRS = enum.auto()  # returns pairs of elements, as `zip` and `dict.items` do
    GIVES_ITERATOR = enum.auto()  # returns an iterator, which does its work only when it is read
    GIVES_HANDLE = enum.auto()  # returns an object that cannot be sent to another process
    GIVES_FIGURE = enum.auto()  # returns a matplotlib figure, or a part of one
    MAKES_FIGURE = enum.auto()
    ENDS_FIGURE = enum.auto()
    SETS_MODE = enum.auto()  # a context manager that only sets a mode, so worker and kernel can both enter it
    REPEATABLE = enum.auto()  # a context manager that can be entered again
    SETS_PROCESS = enum.auto()  # changes a setting of the whole process
    READS_CLOCK = enum.auto()
    SHOWS = enum.auto()  # may print
    SPELLS_PATH = enum.auto()  # only puts a path together
    OPENS = enum.auto()  # opens a file, for writing if its mode says so
    WRITES_FIRST = enum.auto()  # writes to the file that its first argument names
    WRITES_SECOND = enum.auto()
    WRITES_RECEIVER = enum.auto()
    WRITES_ELSEWHERE = enum.auto()  # writes to a folder, a database or a server
    REMOVES = enum.auto()  # removes files, overwrites them from an archive, or makes temporary ones
    STARTS_PROGRAM = enum.auto()
    READS_NEXT = enum.auto()  # reads the next part of a file, a video, an iterator or a query
    FETCHES = enum.auto()  # fetches the rows of a query
    ASKS_READER = enum.auto()  # asks a file, video or the like about its state
    SEEDS = enum.auto()  # sets a random generator's state
    DRAWS = enum.auto()  # draws from its library's global random generator
    KEEPS_GENERATOR = enum.auto()  # uses a random generator without drawing from it

    WRITES_PATH = WRITES_FIRST | WRITES_SECOND


E, NOTHING = Effect, Effect(0)
CHANGES_KEYWORD = frozenset({"out", "file", "fp"})  # a library call changes an argument passed by these keywords

# Python's conventions for methods, which the user's own classes follow too.
_ANY_CLASS = {
    E.REMOVES: "extract",
    E.CHANGES_RECEIVER: """append appendleft extend extendleft insert add update setdefault pop popleft popitem remove
        discard clear sort reverse rotate subtract move_to_end difference_update intersection_update
        symmetric_difference_update write writelines writerow writerows writeheader put put_nowait push add_node
        add_nodes_from add_edge add_edges_from __setitem__ __delitem__""",
    E.CHANGES_FIRST: "shuffle",
    E.CHANGES_SECOND | E.HARMLESS: "dump",
    E.CONSUMES | E.READS_ALL_OF_FIRST: """extend extendleft update subtract writelines writerows join union
        difference_update intersection_update""",
    E.GIVES_ELEMENT: "get setdefault pop popleft next choice",
    E.GIVES_ELEMENTS: "copy values",
    E.GIVES_PAIRS: "items",
    E.SHOWS: "write",
    E.SPELLS_PATH: "get",
    E.READS_NEXT: "next read read1 readline readlines readframes grab retrieve get_chunk get_next_data",
    E.READS_NEXT | E.FETCHES: "fetchone fetchmany fetchall fetchdf",
    E.ASKS_READER: "isOpened tell get",
}
# Names that mean the same in every library which has them. They say nothing about the user's own code.
_ANY_LIBRARY = {
    E.PURE: """get items keys values copy count index format join split rsplit strip lstrip rstrip lower upper title
        replace startswith endswith encode item tolist sum mean std min max any all argmax argmin most_common""",
    E.QUICK: "astype clone decode isdigit partition ravel reshape state_dict to_numpy",
    E.CONSUMES | E.READS_ALL_OF_FIRST: "list tuple set frozenset dict sum min max sorted",
    E.GIVES_VIEW: "reshape ravel view squeeze transpose swapaxes detach numpy asarray asanyarray from_numpy",
    E.GIVES_ELEMENT: "min max",
    E.GIVES_ELEMENTS: "list tuple sorted reversed iter filter dict tqdm",
    E.GIVES_ITERATOR: "map filter zip iter enumerate reversed open",
    E.GIVES_HANDLE: "open connect cursor writer DictWriter iter map filter zip",
    E.GIVES_FIGURE: "subplot gca gcf add_subplot",
    E.GIVES_FIGURE | E.MAKES_FIGURE: "figure subplots subplot_mosaic",
    E.ENDS_FIGURE: "show close clf",
    E.SETS_MODE | E.REPEATABLE: "no_grad enable_grad set_grad_enabled inference_mode autocast option_context",
    E.REPEATABLE: "localcontext rc_context config_context suppress nullcontext threadpool_limits tqdm",
    E.SETS_PROCESS: "set_option set_printoptions set_default_dtype set_config",
    E.READS_CLOCK: """now utcnow default_timer timer time time_ns perf_counter perf_counter_ns monotonic monotonic_ns
        process_time process_time_ns""",
    E.SHOWS: "print",
    E.SPELLS_PATH: """Path PurePath abspath basename dirname expanduser format fspath int join joinpath len lower range
        replace rsplit split splitext str strip upper with_name with_stem with_suffix zfill _pm_unwrap""",
    E.OPENS: "open File ZipFile",
    E.WRITES_FIRST: """to_csv to_excel to_feather to_file to_hdf to_html to_json to_latex to_markdown to_netcdf
        to_parquet to_pickle to_stata to_xml to_zarr tofile write_csv write_html write_image write_json write_ndjson
        write_parquet save savefig savemat savetxt savez savez_compressed save_npz save_model save_pretrained
        save_weights imsave imwrite mimsave ExcelWriter HDFStore PdfPages""",
    E.WRITES_SECOND: "save_image save_file urlretrieve write_table",
    E.WRITES_RECEIVER: "write_text write_bytes",
    E.WRITES_ELSEWHERE: "copy2 copyfile copytree execute makedirs mkdir symlink_to to_sql touch",
    E.REMOVES: "extractall NamedTemporaryFile rmdir rmtree TemporaryDirectory unlink unpack_archive",
    E.SEEDS: "seed manual_seed setstate set_state",
}
# The functions and methods of one library, by the name of its package.
_LIBRARIES = {
    "builtins": {
        E.PURE: """abs all any ascii bin bool bytes callable chr complex dict divmod enumerate float format frozenset
            getattr hasattr hash hex id int isinstance issubclass len list max min oct ord pow print range repr reversed
            round set slice sorted str sum tuple type zip""",
        E.CHANGES_FIRST: "setattr delattr next",
        E.GIVES_PAIRS: "zip enumerate",
    },
    "bisect": {E.CHANGES_FIRST: "insort insort_left insort_right"},
    "collections": {E.READS_ALL_OF_FIRST: "Counter OrderedDict deque"},
    "contextlib": {E.SETS_PROCESS: "chdir"},
    "copy": {E.QUICK: "copy deepcopy"},
    "functools": {E.READS_ALL_OF_SECOND: "reduce"},
    "heapq": {
        E.CHANGES_FIRST: "heappush heappop heappushpop heapreplace heapify",
        E.READS_ALL_OF_SECOND: "nlargest nsmallest",
    },
    "httpx": {E.WRITES_ELSEWHERE: "post put patch delete"},
    "joblib": {E.WRITES_SECOND: "dump"},
    "logging": {E.SETS_PROCESS: "setLevel basicConfig"},
    "math": {E.READS_ALL_OF_FIRST: "fsum prod"},
    "numpy": {
        E.CHANGES_FIRST: "copyto place putmask fill_diagonal put_along_axis at",
        E.QUICK: "abs arange array asarray concatenate copy frombuffer full ones ones_like sqrt zeros zeros_like",
        E.READS_ALL_OF_FIRST: "array fromiter",
        E.SETS_MODE | E.REPEATABLE: "errstate printoptions",
        E.SETS_PROCESS: "seterr",
        E.KEEPS_GENERATOR: "default_rng spawn get_state get_bit_generator jumped",
    },
    "os": {
        E.WRITES_SECOND: "rename replace",
        E.STARTS_PROGRAM: "system popen",
        E.SETS_PROCESS: "chdir",
        E.REMOVES: "remove",
    },
    "pandas": {
        E.READS_ALL_OF_FIRST: "DataFrame Series concat from_records",
        E.APPLIES: """agg aggregate apply applymap map transform progress_aggregate progress_apply progress_applymap
            progress_map progress_transform""",
    },
    "random": {E.KEEPS_GENERATOR: "getstate"},
    "requests": {E.WRITES_ELSEWHERE: "post put patch delete"},
    "shutil": {E.WRITES_SECOND: "copy copy2 copyfile move"},
    "sklearn": {E.DRAWS: "resample shuffle train_test_split"},
    "statistics": {E.READS_ALL_OF_FIRST: "fmean mean median mode pstdev pvariance stdev variance"},
    "struct": {E.QUICK: "unpack"},
    "subprocess": {E.STARTS_PROGRAM: "run call Popen check_call check_output"},
    "time": {E.HARMLESS: "sleep"},
    "torch": {
        E.WRITES_SECOND: "save",
        E.DRAWS: """seed manual_seed rand rand_like randn randn_like randint randint_like randperm normal bernoulli
            multinomial poisson""",
        E.KEEPS_GENERATOR: "get_state",
    },
}
# For these classes, the methods that change the receiver are all listed here, whatever the convention is.
_CHANGING_METHODS = {
    ("numpy", "ndarray"): "sort fill put resize partition itemset setfield setflags",
    ("pandas", "DataFrame", "Series"): "update insert pop",
    ("torch.optim", "Optimizer"): "step zero_grad",
    ("sklearn.base", "BaseEstimator"): " ".join(estimators.CHANGES),
    ("PIL.Image", "Image"): "alpha_composite draft paste putalpha putdata putpalette putpixel seek thumbnail",
    ("io", "IOBase"): "write writelines truncate",
}
# In `_LIBRARIES`, these effects apply only to that library's functions: most calls of `rename` are not `os.rename`.
_NEEDS_OWNER = E.PURE | E.QUICK | E.DRAWS | E.WRITES_SECOND | E.WRITES_ELSEWHERE | E.STARTS_PROGRAM | E.REMOVES
# These effects are also assumed for a user's function of the same name, which usually wraps the library's. A wrong
# guess only keeps a line in the kernel.
_HINTS = E.READS_CLOCK | E.GIVES_HANDLE | E.GIVES_ITERATOR | E.GIVES_FIGURE
_OF_METHODS = E.CHANGES_RECEIVER | E.PURE | E.QUICK  # for methods only: `rows.sort()`, not `np.sort`
_LISTED_NAMES = frozenset(
    " ".join(names for row in (_ANY_CLASS, _ANY_LIBRARY, *_LIBRARIES.values()) for names in row.values()).split()
)
_DATA_LIBRARIES = frozenset({"array", "builtins", "collections", "numpy", "pandas", "pathlib", "re", "scipy", "torch"})


def _union(effects: Iterable[Effect]) -> Effect:
    return functools.reduce(operator.or_, set(effects), NOTHING)


def _listed(row: dict[Effect, str], name: str) -> Effect:
    """Return the effects under which one of the tables above lists this name."""
    return _union(effect for effect, names in row.items() if name in names and name in names.split())


@functools.lru_cache(maxsize=4096)
def _of_library(module: str, name: str, is_method: bool = False) -> Effect:
    """Look up the effects of a function or method that is defined in the given library module."""
    package = module.partition(".")[0].lstrip("_")  # `heapq` has its functions from `_heapq`
    own = _listed(_LIBRARIES.get("os" if package in ("posix", "nt") else package, {}), name)
    common = _listed(_ANY_CLASS, name) | _listed(_ANY_LIBRARY, name)
    return common | (own & ~_NEEDS_OWNER) if is_method else own | (common & ~_OF_METHODS)


@functools.lru_cache(maxsize=4096)
def of_name(name: str) -> Effect:
    """Return what a call may do when only the name of the function or method is known."""
    libraries = _LIBRARIES if name in _LISTED_NAMES else ()
    return _union(_of_library(library, name, is_method=True) for library in libraries)


def of_function(function: Any, name: str) -> Effect:
    """Return what a call of `function` does. `name` is the variable that holds it."""
    if not isinstance(function, FunctionType | BuiltinFunctionType | MethodType | type):
        if (inner := attributes_of(function).get("__wrapped__")) is not None:  # as by `functools.cache`
            return of_function(inner, name)
        return of_name(name) & (_HINTS if is_users(type(function)) else ~_OF_METHODS)
    own_name, module = getattr(function, "__name__", name), function.__module__
    if (receiver := getattr(function, "__self__", None)) is not None and not isinstance(receiver, ModuleType):
        return of_method(receiver, own_name)
    if module == "__main__" or own_file(sys.modules.get(str(module))):
        return of_name(name) & _HINTS
    return _of_library(str(module), own_name) | _of_library(str(module), name)


def of_method(receiver: Any, name: str) -> Effect:
    """Return what `receiver.name(...)` does: `rows.append` changes its receiver, and `np.append` does not."""
    if receiver is UNKNOWN:
        return of_name(name)
    if isinstance(receiver, ModuleType):
        if own_file(receiver):
            return of_function(module_dict(receiver).get(name), name)
        return _of_library(receiver.__name__, name)
    kind = receiver if isinstance(receiver, type) else type(receiver)
    definer = next((base for base in kind.__mro__ if name in vars(base)), None)
    found = of_name(name) if definer is None else _of_library(str(definer.__module__), name, is_method=True)
    if definer is not None and is_users(definer):
        found = _listed(_ANY_CLASS, name) | (found & _HINTS)
    return found | E.CHANGES_RECEIVER if _changes(receiver, name) else found & ~E.CHANGES_RECEIVER


def _changes(receiver: Any, method: str) -> bool:
    """Return whether calling this method is known to change the receiver."""
    kind = type(receiver)
    is_request = method == "put" and hasattr(kind, "post")  # an HTTP client's `put`, not a queue's
    if is_request or isinstance(receiver, type | tuple | frozenset) or is_value_type(kind):
        return False
    if isinstance(receiver, loaded("torch", "Tensor")):
        return method.endswith("_") and not method.endswith("__")
    for classes, methods in _CHANGING_METHODS.items():
        if isinstance(receiver, loaded(*classes)) and not (classes[0] == "sklearn.base" and is_users(kind)):
            return method in methods.split()
    return E.CHANGES_RECEIVER in of_name(method) and hasattr(kind, method)


def of_code(code: Callees) -> Effect:
    """Return the combined effects of the calls in some code and in the user's functions that it reaches.

    This shows, for example, whether an item may write a file or start a program from inside a helper function.
    """
    found, resolved = NOTHING, set[str]()
    for each, variables in code.scopes:
        names = names_in(each)
        for name in names.read & names.mentioned:
            if callable(value := variables.get(name)):
                found |= of_function(value, name)
                resolved.add(name)
        for owner, word in names.attributes:
            value = variables.get(owner) if owner in names.read else None
            if isinstance(value, ModuleType):
                found |= of_method(value, word)
            else:
                found |= _of_library(owner, word) if owner in names.imported else of_name(word)
    return found | _union(map(of_name, code.words - code.of_modules - resolved))


def changed_variables(names: Names) -> frozenset[str]:
    """Return the local and global variables whose objects a function visibly changes, as by `d[k] = v` or `d.pop()`.

    The planner thus learns what a call of one of the user's functions may change, without running it.
    """
    return names.stored_into | {owner for owner, word in names.attributes if E.CHANGES_RECEIVER in of_name(word)}


def is_data(obj: Any) -> bool:
    """Return whether `obj` only holds values, as far as is known, so that its methods can be judged by their names.

    The `get` method of any other object, such as a network client, may be the slow part of the loop.
    """
    kind = type(obj)
    return isinstance(obj, Mapping) or kind.__module__.partition(".")[0] in _DATA_LIBRARIES or is_value_type(kind)


def changed_with(obj: Any) -> list[Any]:
    """Return `obj` and the objects that change with it: a torch optimizer's parameters, or a pipeline's steps.

    The planner can then count `optimizer.step()` as a change to the model.
    """
    if estimators.is_estimator(obj):
        return list(estimators.parts_of(obj).values())
    groups = obj.param_groups if isinstance(obj, loaded("torch.optim", "Optimizer")) else ()
    return [obj, *(parameter for group in groups for parameter in group["params"])]


def changes_in_place(obj: Any) -> bool:
    """Return whether `obj += other` may change the object itself.

    If so, as for a list, the statement also affects every other variable that holds the object.
    """
    if obj is UNKNOWN or isinstance(obj, list | set | dict | deque | bytearray | array.array):
        return True
    return any(hasattr(type(obj), f"__i{name}__") for name in ("add", "sub", "mul", "truediv", "or", "and"))
