"""Runs any tests with the native kernels built for 64-bit Arm: `pytest -p tests.arm.plugin`.

Python and PyTorch stay on this machine, where they are quick. Only the kernels run under qemu, in
`guest.cpp`: each call takes a copy of the memory that its arguments point into, and brings it back.
"""

import ctypes
import functools
import hashlib
import inspect
import os
import runpy
import shutil
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsemod import _native

ROOT, GUEST = Path(__file__).parents[2], Path(__file__).with_name("guest.cpp")
SOURCES = Path(_native.__file__).with_name("csrc")
COMPILERS = {"gcc": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
# The oldest kind of processor, so that an instruction that only newer ones have is an error.
EMULATOR = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu"]


def pytest_addoption(parser):
    parser.addoption("--arm-compiler", choices=COMPILERS, default="gcc", help="builds the kernels")


def pytest_load_initial_conftests(early_config):
    """This early, because a conftest asks which builds there are as it is imported."""
    compiler = COMPILERS[early_config.known_args_namespace.arm_compiler]
    for tool in (EMULATOR[0], COMPILERS["gcc"][0], compiler[0]):  # Clang uses GCC's libraries.
        if not shutil.which(tool):
            raise pytest.UsageError(
                f"The Arm tests need {tool}. On Debian or Ubuntu, run "
                "`apt-get install qemu-user g++-aarch64-linux-gnu clang`."
            )
    guest = Guest(cross_build(compiler))
    patch = pytest.MonkeyPatch()
    early_config.add_cleanup(guest.stop)
    early_config.add_cleanup(patch.undo)
    guest.stand_in(patch)


def pytest_report_header(config):
    return f"native kernels: neon, built by {config.getoption('arm_compiler')}, under qemu"


def cross_build(compiler):
    """The folder of `guest` and `kernels.so`, which is kept until their sources change."""
    command = [*compiler, *runpy.run_path(ROOT / "setup.py")["FLAGS"], "-fPIC"]
    digest = hashlib.sha256(subprocess.check_output([*compiler, "--version"]))
    digest.update(" ".join(command).encode())
    for path in [*sorted(SOURCES.iterdir()), GUEST]:
        digest.update(path.read_bytes())
    folder = ROOT / "build" / "arm" / digest.hexdigest()[:16]
    if (folder / "guest").exists():
        return folder

    def run(*arguments):
        if subprocess.run([*command, *arguments], cwd=folder).returncode:
            raise pytest.UsageError(f"{compiler[0]} could not build the kernels for Arm.")

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(functools.partial(run, "-c"), sorted(SOURCES.glob("*.cpp"))))
    run("-shared", *sorted(folder.glob("*.o")), "-o", "kernels.so")
    run(GUEST, "-ldl", "-o", "guest")
    return folder


def words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def arrays_in(frame):
    """For the address of each NumPy array and ctypes object in `frame`, that and its size."""
    kinds = np.ndarray, ctypes.Array, ctypes.c_bool
    arrays = (np.asarray(each) for each in frame.f_locals.values() if isinstance(each, kinds))
    return {array.ctypes.data: (array.ctypes.data, array.nbytes) for array in arrays}


class Guest:
    """The emulated process. It starts on first use, and again after a crash."""

    def __init__(self, folder):
        self.command = [*EMULATOR, folder / "guest", folder / "kernels.so"]
        self.process, self.lock = None, threading.Lock()
        self.storages = {}  # For the address of a tensor, the start and the size of its storage.

    def stand_in(self, patch):
        """Become the only build of the native kernels."""
        data_ptr, start_of = torch.Tensor.data_ptr, torch.UntypedStorage.data_ptr

        def noted_data_ptr(tensor):
            if address := data_ptr(tensor):
                storage = tensor.untyped_storage()
                self.storages[address] = storage.data_ptr(), storage.nbytes()
            return address

        def noted_start(storage):
            self.storages[start_of(storage)] = start_of(storage), storage.nbytes()
            return start_of(storage)

        library = {
            kernel: functools.partial(self.call, symbol)
            for kernel, symbol in _native.SYMBOLS.items()
        }
        patch.setattr(torch.Tensor, "data_ptr", noted_data_ptr)
        patch.setattr(torch.UntypedStorage, "data_ptr", noted_start)
        patch.setattr(_native, "runnable", lambda: ("neon",))
        patch.setattr(_native, "load", {"neon": library}.__getitem__)  # None would skip tests.
        patch.setattr(_native, "build", "neon")
        patch.setattr(_native, "library", library)

    def call(self, symbol, packed):
        arguments = memoryview(packed).cast("q").tolist()
        arrays = arrays_in(inspect.currentframe().f_back.f_back)  # Who called `_native.call`.
        regions = [arrays.get(argument) or self.storages.get(argument) for argument in arguments]
        with self.lock:
            try:
                return self.exchange(symbol, arguments, regions)
            except (EOFError, BrokenPipeError):
                raise RuntimeError(f"The Arm guest ended in {symbol}: {self.stop()}") from None
            except BaseException:  # A timeout, say, leaves half a message in the pipe.
                self.stop()
                raise

    def exchange(self, symbol, arguments, regions):
        if self.process is None:
            self.start()
        distinct = list(dict.fromkeys(filter(None, regions)))
        buffers = [(ctypes.c_char * size).from_address(start) for start, size in distinct]
        message = [words(len(symbol)), symbol.encode(), words(len(buffers))]
        for buffer in buffers:
            message += [words(len(buffer)), buffer]
        message.append(words(len(arguments)))
        for argument, region in zip(arguments, regions, strict=True):
            if region:
                message.append(words(distinct.index(region), argument - region[0]))
            else:
                message.append(words(-1, self.launch if argument == _native._launch else argument))
        self.process.stdin.writelines(message)
        self.process.stdin.flush()

        has_succeeded = self.receive(ctypes.c_int64()).value
        for buffer in buffers:
            self.receive(buffer)
        return bool(has_succeeded)

    def receive(self, buffer):
        if self.process.stdout.readinto(buffer) < ctypes.sizeof(buffer):
            raise EOFError
        return buffer

    def start(self):
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OMP_WAIT_POLICY": "passive"},
            pipesize=1 << 20,
        )
        self.launch = self.receive(ctypes.c_int64()).value

    def stop(self):
        """Returns the exit status, which is negative for a signal."""
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill()
        process.communicate()
        return process.returncode
