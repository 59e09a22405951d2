"""Runs the body of a test in real processes, which are launched once and shared between tests.

This module must not import sparsemod: some tests need a process that has not.
"""

import contextlib
import datetime
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

TIME_LIMIT = 90
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": LOOPBACK, "TP_SOCKET_IFNAME": LOOPBACK}

_worlds = {}


class World:
    """Processes in one gloo group. With RPC, they are also the workers w0, w1 and so on."""

    def __init__(self, size, with_rpc):
        # Forking from a server that has imported PyTorch saves seconds per process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", __name__])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, with_rpc, self.folder.name, theirs
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, scenario, arguments, ranks):
        """Run `scenario` on the first `ranks` processes. Return what went wrong, if anything."""
        waiting = self.pipes[:ranks]
        for pipe in waiting:
            pipe.send((scenario.__module__, scenario.__name__, arguments))
        deadline = time.monotonic() + TIME_LIMIT
        while waiting:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                return f"Ranks {list(map(self.pipes.index, waiting))} hung for {TIME_LIMIT} s."
            for pipe in ready:
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "The process died."
                if failure:
                    return f"On rank {self.pipes.index(pipe)}:\n{failure}"
                waiting.remove(pipe)
        return None

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, with_rpc, folder, pipe):
    os.environ.update(ON_LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/group",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=2 * TIME_LIMIT),
    )
    if with_rpc:
        from torch.distributed import rpc  # PyTorch is going to remove it.

        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc")
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_attempt(*pipe.recv()))
    os._exit(1)  # The test run is gone, so nobody will shut RPC down with us.


def _attempt(module, name, arguments):
    try:
        scenario = getattr(importlib.import_module(module), name).__wrapped__
        torch.manual_seed(0)
        with warnings.catch_warnings():
            for category in ("DeviceMismatchWarning", "UnregisteredSparseWarning"):
                warnings.simplefilter("error", getattr(sys.modules["sparsemod"], category))
            scenario(**arguments)
    except BaseException:  # pytest's own failures are no `Exception`s.
        return traceback.format_exc()
    return None


def on_ranks(size, *, with_rpc=False, driver_only=False, fresh=False):
    """Run the decorated test on each of `size` ranks, under a time limit.

    With `driver_only` it runs on rank 0, while the others serve RPCs. With `fresh` it gets
    processes of its own. After a failure, the next test gets new ones too.
    """

    def decorate(scenario):
        @functools.wraps(scenario)
        def test(**arguments):
            key = size, with_rpc, fresh
            if key not in _worlds:
                _worlds[key] = World(size, with_rpc)
            failure = "Interrupted."
            try:
                failure = _worlds[key].run(scenario, arguments, 1 if driver_only else size)
            finally:
                if failure or fresh:
                    _worlds.pop(key).close()
            if failure:
                pytest.fail(failure, pytrace=False)

        return test

    return decorate


def close_all():
    while _worlds:
        _worlds.popitem()[1].close()
