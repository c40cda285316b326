"""Storage of a run's data on the workers of a Dask cluster, so that tasks need not include it.

The data is in a worker plugin, because the scheduler sends a plugin to every worker that joins or
restarts. A scattered future would be lost with its workers.
"""

import threading
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Client, WorkerPlugin, get_worker
from joblib import parallel_config

_LOCK = threading.Lock()
_PLUGIN_NAMES: dict[tuple[str, int], str] = {}


class _DataPlugin(WorkerPlugin):
    def __init__(self, value: Any) -> None:
        self.value = value


def bind_on_workers(function: Callable[..., Any], value: Any, client: Client) -> Callable[..., Any]:
    """Return `partial(function, value)` for tasks. Workers release `value` when it is collected."""
    key = client.id, id(value)
    with _LOCK:
        if key not in _PLUGIN_NAMES:
            name = f"deap_nn-{uuid.uuid4().hex}"
            client.register_plugin(_DataPlugin(value), name=name)
            _PLUGIN_NAMES[key] = name
            weakref.finalize(value, _unregister_plugin, weakref.ref(client), key).atexit = False
        return partial(_call_with_data, function, _PLUGIN_NAMES[key])


def _call_with_data(function: Callable[..., Any], name: str, *arguments: Any) -> Any:
    plugin: Any = get_worker().plugins[name]
    with parallel_config(backend="sequential"):
        return function(plugin.value, *arguments)


def _unregister_plugin(reference: Callable[[], Client | None], key: tuple[str, int]) -> None:
    name, client = _PLUGIN_NAMES.pop(key), reference()
    if client is not None and client.status == "running":
        # Garbage collection can run in the client's event loop thread, so this must not block.
        client.loop.add_callback(client.unregister_worker_plugin, name)  # type: ignore[union-attr]
