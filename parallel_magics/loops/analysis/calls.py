"""The calls whose effect we know."""

import array
import io
from collections import deque
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from parallel_magics.loops.analysis import estimators
from parallel_magics.loops.analysis.facts import UNKNOWN, is_dataframe
from parallel_magics.transfer.kinds import is_value_type, loaded


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Methods that change their receiver, whatever its class.
MUTATORS = _words(
    "append appendleft extend extendleft insert add update setdefault pop popleft popitem remove discard clear "
    "sort reverse rotate subtract move_to_end difference_update intersection_update "
    "symmetric_difference_update write writelines writerow writerows writeheader put put_nowait push "
    "add_node add_nodes_from add_edge add_edges_from __setitem__ __delitem__"
)
_OF_DATA = _words("array builtins collections numpy pandas pathlib re scipy torch")
_ARRAY_MUTATORS = _words("sort fill put resize partition itemset setfield setflags")
_DATAFRAME_MUTATORS = _words("update insert pop")
_FILE_MUTATORS = _words("write writelines truncate")

# Functions that change an argument, with its position.
CHANGES_ARGUMENT = {
    **dict.fromkeys(_words("heappush heappop heappushpop heapreplace heapify insort insort_left insort_right"), 0),
    **dict.fromkeys(_words("shuffle copyto place putmask fill_diagonal put_along_axis setattr delattr next at"), 0),
    "dump": 1,
}
CHANGES_KEYWORD = _words("out file fp")

# Builtins and methods that change nothing and take no time worth moving to a worker.
PURE_BUILTINS = _words(
    "abs all any ascii bin bool bytes callable chr complex dict divmod enumerate float format frozenset getattr "
    "hasattr hash hex id int isinstance issubclass len list max min oct ord pow print range repr reversed round "
    "set slice sorted str sum tuple type zip"
)
PURE_METHODS = _words(
    "get items keys values copy count index format join split rsplit strip lstrip rstrip lower upper title replace "
    "startswith endswith encode item tolist sum mean std min max any all argmax argmin most_common"
)

# These read an iterator to its end at once.
CONSUMERS = _words(
    "extend extendleft update subtract writelines writerows list tuple set frozenset dict sum min max sorted join "
    "union difference_update intersection_update"
)

# With these, the same is sure enough to start on later items. Each has the position of that argument.
READS_TO_END = {
    **dict.fromkeys(CONSUMERS, 0),
    **dict.fromkeys(_words("Counter DataFrame OrderedDict Series array concat deque fromiter from_records"), 0),
    **dict.fromkeys(_words("fmean fsum mean median mode prod pstdev pvariance stdev variance"), 0),
    **dict.fromkeys(_words("nlargest nsmallest reduce"), 1),
}
# pandas' methods that call a function for each value, row, column or group.
APPLIES = _words(
    "agg aggregate apply applymap map transform "
    "progress_aggregate progress_apply progress_applymap progress_map progress_transform"
)

# What these return is, or holds, parts of their receiver or arguments.
SAME_OBJECT = _words("reshape ravel view squeeze transpose swapaxes detach numpy asarray asanyarray from_numpy")
ONE_ELEMENT = _words("get setdefault pop popleft next min max choice")
SAME_ELEMENTS = _words("list tuple sorted reversed iter filter dict copy values tqdm")
PAIRED_ELEMENTS = _words("zip enumerate items")

# Context managers that only set a mode, and so can be entered on both sides.
MODES = _words("no_grad enable_grad set_grad_enabled inference_mode autocast errstate printoptions option_context")
# Entering these again does what entering them did.
REPEATABLE = MODES | _words("localcontext rc_context config_context suppress nullcontext threadpool_limits tqdm")

CLOCKS = frozenset(
    {"now", "utcnow", "default_timer", "timer"}
    | {name + unit for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")}
)
SHOWS = _words("print write")
MAKES_HANDLE = _words("open connect cursor writer DictWriter iter map filter zip")
MAKES_FIGURE = _words("figure subplots subplot_mosaic")
GIVES_FIGURE = MAKES_FIGURE | _words("subplot gca gcf add_subplot")  # or a part of one
ENDS_FIGURE = _words("show close clf")

# These write to the path that is their first argument; some to their second, or their receiver.
SAVES_OBJECT = _words("save_image save_file urlretrieve write_table")
PATH_COMES_SECOND = {
    "save": _words("torch"),
    "dump": _words("joblib"),
    **dict.fromkeys(_words("copy copy2 copyfile move"), _words("shutil")),
    **dict.fromkeys(_words("rename replace"), _words("os")),
}
WRITES_FILE = _words(
    "to_csv to_excel to_feather to_file to_hdf to_html to_json to_latex to_markdown to_netcdf to_parquet to_pickle "
    "to_stata to_xml to_zarr tofile write_csv write_html write_image write_json write_ndjson write_parquet "
    "savefig savemat savetxt savez savez_compressed save_npz save_model save_pretrained save_weights imsave imwrite "
    "mimsave ExcelWriter HDFStore PdfPages"
).union(SAVES_OBJECT, PATH_COMES_SECOND)
WRITES_RECEIVER = _words("write_text write_bytes")
OPENS_FILE = _words("open File ZipFile")  # their mode tells
PATH_KEYWORDS = _words("file filename fname fp f name path path_or_buf")
SPELLS_PATH = _words(
    "Path PurePath abspath basename dirname expanduser format fspath get int join joinpath len lower range replace "
    "rsplit split splitext str strip upper with_name with_stem with_suffix zfill _pm_unwrap"
)

# Draws.
SEEDS = _words("seed manual_seed setstate set_state")
MAKES_GENERATOR = _words("default_rng spawn get_state getstate get_bit_generator jumped")
TAKES_GENERATOR = _words("random_state rng generator seed")
TORCH_DRAWS = SEEDS | _words(
    "rand rand_like randn randn_like randint randint_like randperm normal bernoulli multinomial poisson"
)
SKLEARN_DRAWS = _words("resample shuffle train_test_split")
# These give one number, with up to so many arguments.
SCALAR_DRAWS = {
    **dict.fromkeys(_words("random rand randn standard_normal"), 0),
    **dict.fromkeys(_words("choice exponential expovariate poisson"), 1),
    **dict.fromkeys(_words("binomial gauss integers normal normalvariate randint randrange uniform"), 2),
}

# Reads of a file, a video or a query.
FETCHES = _words("fetchone fetchmany fetchall fetchdf")
READS = FETCHES | _words("next read read1 readline readlines readframes grab retrieve get_chunk get_next_data")
ASKS_READER = _words("isOpened tell get")

# Libraries' calls that change nothing, and take about as long as to copy their arguments.
QUICK_FUNCTIONS = {
    "numpy": _words("abs arange array asarray concatenate copy frombuffer full ones ones_like sqrt zeros zeros_like"),
    "copy": _words("copy deepcopy"),
    "struct": _words("unpack"),
}
QUICK_METHODS = _words("astype clone decode isdigit partition ravel reshape to_numpy")

# These change a setting of the process that calls them.
SETTERS = _words("chdir set_option set_printoptions seterr set_default_dtype set_config setLevel basicConfig")
# To call one of these a second time for the same item, or in another process, does harm.
ONLY_ONCE = _words(
    "breakpoint commit executemany getpass input post rename rmdir rmtree send sendall sendmail set_trace unlink"
)
WRITING_MODES = _words("w w+ wb wb+ w+b wt r+ rb+ r+b")
CHANGES_WORLD = _words("copy2 copyfile copytree execute makedirs mkdir symlink_to to_sql touch")
APPENDING_MODES = _words("a a+ ab at x xb")


def is_data(obj: Any) -> bool:
    """As far as is known, it only holds values. The `get` of anything else, such as a client, may be the slow part."""
    return isinstance(obj, Mapping) or type(obj).__module__.partition(".")[0] in _OF_DATA or is_value_type(type(obj))


def changes_receiver(method: str, receiver: Any) -> bool:
    """Whether the call is known to change an object of this type: `rows.append` does, `np.append` does not."""
    if method == "put" and hasattr(type(receiver), "post"):  # an HTTP client's
        return False
    if receiver is UNKNOWN:
        return method in MUTATORS
    if isinstance(receiver, ModuleType | type | tuple | frozenset) or is_value_type(type(receiver)):
        return False
    if isinstance(receiver, loaded("numpy", "ndarray")):
        return method in _ARRAY_MUTATORS
    if isinstance(receiver, loaded("torch", "Tensor")):
        return method.endswith("_") and not method.endswith("__")
    if isinstance(receiver, loaded("torch.optim", "Optimizer")):
        return method in ("step", "zero_grad")
    if estimators.is_estimator(receiver):
        return method in estimators.CHANGES
    if is_dataframe(receiver):
        return method in _DATAFRAME_MUTATORS
    if isinstance(receiver, io.IOBase):
        return method in _FILE_MUTATORS
    return method in MUTATORS and hasattr(type(receiver), method)


def changed_with(obj: Any) -> list[Any]:
    """The objects that a change to `obj` changes."""
    groups = obj.param_groups if isinstance(obj, loaded("torch.optim", "Optimizer")) else ()
    return [obj, *(parameter for group in groups for parameter in group["params"])]


def changes_in_place(obj: Any) -> bool:
    """Whether `obj += other` may change the object itself."""
    if obj is UNKNOWN or isinstance(obj, list | set | dict | deque | bytearray | array.array):
        return True
    return any(hasattr(type(obj), f"__i{name}__") for name in ("add", "sub", "mul", "truediv", "or", "and"))
