"""One guard for a whole tree of modules, in place of several for each.

Each of Dynamo's guards is a few objects that are out of the processor's cache by the next call. Hundreds of
them cost a small model several percent, where passes over flat lists cost a fraction of that.
"""

from __future__ import annotations

import collections
import operator
import weakref
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from dynamo_polyfills.hooks import guards

Path = tuple[str, ...]
_CLAIM = "no submodule has a new hook, or an instance attribute that hides a member"


class _Watch:
    """Holds when, below the given root, some tables are empty and some instance attributes are absent."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.paths: dict[int, list[Path]] = collections.defaultdict(list)
        self._index(root, (), ())
        self.empty: set[tuple[Path, str]] = set()
        self.absent: set[tuple[Path, str]] = set()
        self._views: dict[int, _View] = {}

    def _index(self, module: Any, path: Path, above: tuple[int, ...]) -> None:
        if module is not None and id(module) not in above:
            self.paths[id(module)].append(path)
            for name, child in vars(module).get("_modules", {}).items():
                self._index(child, (*path, name), (*above, id(module)))

    def __call__(self, root: torch.nn.Module) -> bool:
        view = self._views.get(id(root))
        if view is None or not view.is_current():
            try:
                view = self._views[id(root)] = _View(root, self)
            except (KeyError, TypeError):  # Another kind of tree, which stock's guards reject as well.
                return False
        view.may_have_hooks = view.may_have_hooks and any(view.tables)
        return not (view.may_have_hooks or any(map(dict.__contains__, view.instances, view.absent)))


class _View:
    """The dicts of one tree that a watch looks at, and the links by which they were found."""

    def __init__(self, root: torch.nn.Module, watch: _Watch) -> None:
        views, key = watch._views, id(root)
        self._forget = weakref.ref(root, lambda _: views.pop(key, None))
        self._handles = RemovableHandle.next_id
        self._holders: list[Any] = []
        self._names: list[str] = []
        self._found: list[Any] = []
        self._instances = {(): vars(root)}
        self.tables = [self._instance(path)[name] for path, name in watch.empty]
        self.may_have_hooks = True
        self.instances = [self._instance(path) for path, _ in watch.absent]
        self.absent = [name for _, name in watch.absent]

    def _instance(self, path: Any) -> dict[str, Any]:
        if path not in self._instances:
            children = self._follow(self._instance(path[:-1]), "_modules")
            self._instances[path] = vars(self._follow(children, path[-1]))
        return self._instances[path]

    def _follow(self, holder: Any, name: str) -> Any:
        self._holders.append(holder)
        self._names.append(name)
        self._found.append(holder[name])
        return holder[name]

    def is_current(self) -> bool:
        # Every registration makes a handle, so empty tables stay empty while no handle is made.
        linked = map(dict.get, self._holders, self._names)
        return self._handles == RemovableHandle.next_id and all(map(operator.is_, linked, self._found))


def add(builder: Any, source: Any, kind: str, name: str) -> bool:
    """Watch that `name` is `empty` or `absent` on the module at `source`. False if it takes a plain guard."""
    # With this option Dynamo skips the guards of an unchanged tree, and has to know every dict in it.
    if getattr(torch._dynamo.config, "use_recursive_dict_tags_for_guards", False):
        return False
    module, watches = guards.value_for(builder, source), vars(builder).setdefault("polyfills_watches", {})
    for outer in reversed(guards.path_of(source)):
        if outer not in watches:
            root = guards.value_for(builder, outer)
            watches[outer] = _Watch(root) if isinstance(root, torch.nn.Module) else None
        if (watch := watches[outer]) is not None and id(module) in watch.paths:
            if not (watch.empty or watch.absent):
                guards.add_check(builder.get_guard_manager_from_source(outer), watch, _CLAIM)
            getattr(watch, kind).update((path, name) for path in watch.paths[id(module)])
            return True
    return False
