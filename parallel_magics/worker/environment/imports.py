"""Keeps a worker's imports in line with the kernel's."""

import importlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from parallel_magics.patches import Patches
from parallel_magics.transfer.origin import package_of
from parallel_magics.worker.environment import dormant

Hook = Callable[[ModuleType], object]


class Sources(NamedTuple):
    """A command that gives a worker on another machine the file name and source of each of the user's own modules."""

    modules: dict[str, tuple[str, bytes]]

    def run(self, *_: object) -> None:
        """Make later imports and tracebacks use these sources."""
        importer.sources = self.modules
        for file, source in self.modules.values():  # linecache never checks the disk for an entry with no mtime
            with suppress(SyntaxError, UnicodeError):
                linecache.cache[file] = len(source), None, importlib.util.decode_source(source).splitlines(True), file


class _SentLoader(SourceFileLoader):
    """Loads a module from the source that was sent.

    The module keeps the kernel's file name, so that tracebacks show its lines there.
    """

    def get_data(self, path: str) -> bytes:
        return importer.sources[self.name][1] if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> Any:
        raise OSError("there is no file, and so no cached bytecode")


class Importer:
    """A finder that loads the user's modules from the kernel's files, and runs hooks after an import."""

    def __init__(self) -> None:
        self._files: Mapping[str, tuple[str, int]] = {}
        self.sources: dict[str, tuple[str, bytes]] = {}
        self._stale = False  # files may have appeared since the finders last looked
        self._versions: dict[str, int] = {}  # the version of each user module that this process has loaded
        self._hooks: dict[str, list[Hook]] = {}

    def install(self) -> None:
        """Put this finder first on `sys.meta_path`, unless it is there already."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            Patches().on_undo(self._uninstall)

    def _uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def patch_when_imported(self, name: str, hook: Hook, patches: Patches) -> None:
        """Like `when_imported`, for a hook that adds to `patches`. Undoing those cancels the hook if it still waits."""
        self.install()
        patches.on_undo(self.forget_hook, name, hook)
        self.when_imported(name, hook)

    def when_imported(self, name: str, hook: Hook) -> None:
        """Run `hook` now, or once the module is imported, so that a job does not pay for libraries it never uses."""
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            self._hooks.setdefault(name, []).append(hook)

    def when_package_imported(self, name: str, hook: Hook) -> None:
        """Like `when_imported`, but also wait until the module's top-level package has finished importing."""
        self.when_imported(package_of(name), lambda _: self.when_imported(name, hook))

    def forget_hook(self, name: str, hook: Hook) -> None:
        """Cancel a hook that still waits for its module's import."""
        if left := [each for each in self._hooks.get(name, ()) if each is not hook]:
            self._hooks[name] = left
        else:
            self._hooks.pop(name, None)

    def waiting_hooks(self) -> dict[str, list[Hook]]:
        """Return the pending hooks, so that those from a pool's initializer can be restored for each later job."""
        return self._hooks

    def restore_hooks(self, hooks: Mapping[str, list[Hook]]) -> None:
        """Reset the pending hooks between jobs: drop the last job's, and keep those given."""
        self._hooks = {name: list(each) for name, each in hooks.items() if name not in sys.modules}

    def follow(self, files: Mapping[str, tuple[str, int]]) -> None:
        """Take the kernel's file and version of each of the user's modules, and reload those that are out of date."""
        self._files, self._stale = files, True
        for name, (_, version) in files.items():
            if name in sys.modules and self._versions.get(name) != version:
                self._versions[name] = version
                try:
                    importlib.reload(sys.modules[name])
                except Exception:  # a job that needs it imports it again, and reports the error
                    sys.modules.pop(name, None)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Find a module of the user's or a preloaded one, and arrange for a module's hooks to run after its import."""
        if self._stale:
            self._stale = False
            _forget_listings()
        spec = None
        if name in self._files:  # the kernel may have left the folder in which it found the module
            file, self._versions[name] = self._files[name]
            spec = importlib.util.spec_from_file_location(name, file)
        if name in self.sources:
            file = self.sources[name][0]
            spec = importlib.util.spec_from_file_location(name, file, loader=_SentLoader(name, file))
        elif any(sent.startswith(f"{name}.") for sent in self.sources):  # a folder with no __init__.py
            spec = ModuleSpec(name, None, is_package=True)
        if not spec and dormant.position_of(name) is not None:
            return ModuleSpec(name, dormant.Waker(self._run_hooks))  # type: ignore[arg-type]
        if name in self._hooks:
            finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
            others = (finder.find_spec(name, path, target) for finder in finders)
            spec = spec or next(filter(None, others), None)
            if spec and spec.loader:
                spec.loader = _HookedLoader(spec.loader, lambda: self._hooks.pop(name, []))  # type: ignore[assignment]
        return spec

    def _run_hooks(self, names: list[str]) -> None:
        for name in names:
            for hook in self._hooks.pop(name, []):
                hook(sys.modules[name])


def _forget_listings() -> None:
    """Clear the finders' cached folder listings.

    `importlib.invalidate_caches` cannot be used here: it imports modules, so the one being looked for could be loaded
    twice.
    """
    for folder, finder in list(sys.path_importer_cache.items()):
        if finder and os.path.isabs(folder) and hasattr(finder, "invalidate_caches"):
            finder.invalidate_caches()
        else:
            del sys.path_importer_cache[folder]


class _HookedLoader:
    """Runs the hooks of a module once its own loader has run it."""

    def __init__(self, loader: Any, take_hooks: Callable[[], list[Hook]]) -> None:
        self._loader, self._take_hooks = loader, take_hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in self._take_hooks():
            hook(module)


importer = Importer()
