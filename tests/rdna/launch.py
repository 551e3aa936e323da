"""launch.py CODE_OBJECT KERNEL WORKGROUPS THREADS OUTPUT_WORDS runs a kernel through libamdhip64.

Its argument is the addresses of its input, which is standard input, and of its output, which is zeros at first and
then goes to standard output. It gets 256 bytes of LDS.
"""

import ctypes
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

hip = ctypes.CDLL(os.environ["ROCM_PATH"] + "/lib/libamdhip64.so.7")


def call(name, *arguments):
    assert getattr(hip, name)(*arguments) == 0, name


path, kernel, workgroups, threads, words = sys.argv[1:]
code, buffers = Path(path).read_bytes(), [sys.stdin.buffer.read(), bytes(4 * int(words))]
module, function, stream, addresses = c_void_p(), c_void_p(), c_void_p(), (c_void_p * 2)()
call("hipInit", 0)
call("hipSetDevice", 0)
call("hipModuleLoadData", byref(module), code)
call("hipModuleGetFunction", byref(function), module, kernel.encode())
call("hipStreamCreateWithFlags", byref(stream), 0)
for i, data in enumerate(buffers):
    call("hipHostMalloc", byref(addresses, 8 * i), c_size_t(len(data)), 0)
    ctypes.memmove(addresses[i], data, len(data))
parameters = (c_void_p * 1)(ctypes.addressof(addresses))
call("hipModuleLaunchKernel", function, int(workgroups), 1, 1, int(threads), 1, 1, 256, stream, parameters, None)
call("hipDeviceSynchronize")
sys.stdout.buffer.write(ctypes.string_at(addresses[1], len(buffers[1])))
