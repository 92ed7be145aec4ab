"""The native functions through which XLA calls a handler that is written in Python.

Python cannot always be entered. It kills a thread that tries to once it has begun to shut down, and XLA then waits for
that thread for ever. Near the recursion limit, a ctypes callback fails and returns whatever was in a register.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_void_p
from typing import Any

import jax
from jax._src import xla_bridge

from fa_numba.dsl.host_code import compiled
from fa_numba.integrations.jax import ffi

Handler = Callable[[ffi.Frame], None]
_CALL, _FAIL, _SKIP = range(3)  # what becomes of a call
_REMEMBERED = 2**14  # pairs of a pass and a device
_mode, _running = ctypes.c_int64(_CALL), ctypes.c_int64(0)


def register(target: str, platform: str, execute: Handler, initialize: Handler | None = None) -> None:
    """Makes `execute` run the calls to `target`. An exception from a handler becomes the error of the whole program.

    On a GPU, `initialize` runs before the first program with such a call starts on a device.
    """
    stages = {"execute": guarded(execute)} | ({"initialize": once(guarded(initialize))} if initialize else {})
    jax.ffi.register_ffi_target(target, {stage: jax.ffi.pycapsule(each) for stage, each in stages.items()}, platform)


def guarded(handler: Handler) -> Any:
    """A native function that calls the handler, counts the calls that are running, and obeys `_mode`."""

    @CFUNCTYPE(None, POINTER(ffi.CallFrame), POINTER(c_void_p))
    def callback(frame: Any, error: Any) -> None:
        error[0] = ffi.answer(handler, frame[0])

    message = b"fa_numba's attention cannot run: Python is shutting down, or is at its recursion limit"
    failure = ffi.ErrorArguments(ctypes.sizeof(ffi.ErrorArguments), None, message, ffi.INTERNAL)
    return _native(f"""
        %slot = alloca ptr
        store ptr %frame, ptr %slot  ; no error has this address, so it shows that there is no answer
        atomicrmw add ptr {_address(_running)}, i64 1 seq_cst
        %mode = load atomic i64, ptr {_address(_mode)} seq_cst, align 8
        switch i64 %mode, label %leave [i64 {_CALL}, label %call  i64 {_SKIP}, label %skip]
    call:
        call void {_function(callback)}(ptr %frame, ptr %slot)
        br label %leave
    skip:
        store ptr null, ptr %slot
        br label %leave
    leave:
        atomicrmw sub ptr {_address(_running)}, i64 1 seq_cst
        %error = load ptr, ptr %slot
        %is_unanswered = icmp eq ptr %error, %frame
        br i1 %is_unanswered, label %fail, label %return
    fail:
        {_load("api", "ptr", "%frame", ffi.CallFrame.api.offset)}
        {_load("create", "ptr", "%api", ffi.Api.XLA_FFI_Error_Create.offset)}
        %failure = call ptr %create(ptr {_address(failure)})
        ret ptr %failure
    return:
        ret ptr %error
    """)


def once(function: Any) -> Any:
    """A native function that skips an initialisation that has succeeded for the same attribute and device.

    XLA initialises every call in every run, even of a CUDA graph. Entering Python for each would slow those runs down.
    """
    done, size = (ctypes.c_uint64 * _REMEMBERED)(), ctypes.sizeof(ffi.OrdinalArguments)
    return _native(f"""
        %query = alloca [{size} x i8], align 8
        {_load("stage", "i32", "%frame", ffi.CallFrame.stage.offset)}
        %is_initialize = icmp eq i32 %stage, {ffi.INITIALIZE}
        br i1 %is_initialize, label %identify, label %forward
    forward:
        %answer = call ptr {_function(function)}(ptr %frame)
        ret ptr %answer
    identify:
        {_load("api", "ptr", "%frame", ffi.CallFrame.api.offset)}
        {_load("context", "ptr", "%frame", ffi.CallFrame.ctx.offset)}
        {_load("ask", "ptr", "%api", ffi.Api.XLA_FFI_DeviceOrdinal_Get.offset)}
        %head = insertvalue {{i64, ptr, ptr, i32}} {{i64 {size}, ptr null, ptr null, i32 0}}, ptr %context, 2
        store {{i64, ptr, ptr, i32}} %head, ptr %query
        %refusal = call ptr %ask(ptr %query)
        {_load("ordinal", "i32", "%query", ffi.OrdinalArguments.device_ordinal.offset)}
        %device = zext i32 %ordinal to i64
        {_load("attributes", "ptr", "%frame", ffi.CallFrame.attrs.offset + ffi.Attributes.attrs.offset)}
        %span = load ptr, ptr %attributes
        {_load("text", "ptr", "%span", ffi.ByteSpan.ptr.offset)}
        {_load("length", "i64", "%span", ffi.ByteSpan.len.offset)}
        %has_device = icmp eq ptr %refusal, null
        br i1 %has_device, label %hash, label %refuse
    refuse:
        ret ptr %refusal
    hash:  ; FNV-1a's step, from the device's number
        %index = phi i64 [0, %identify], [%next, %hash]
        %so_far = phi i64 [%device, %identify], [%key, %hash]
        %place = getelementptr i8, ptr %text, i64 %index
        %byte = load i8, ptr %place
        %wide = zext i8 %byte to i64
        %mixed = xor i64 %so_far, %wide
        %key = mul i64 %mixed, 1099511628211
        %next = add i64 %index, 1
        %has_more = icmp ult i64 %next, %length
        br i1 %has_more, label %hash, label %look
    look:
        %number = urem i64 %key, {_REMEMBERED}
        %slot = getelementptr i64, ptr {_address(done)}, i64 %number
        %known = load atomic i64, ptr %slot acquire, align 8
        %is_done = icmp eq i64 %known, %key
        br i1 %is_done, label %skip, label %call
    skip:
        ret ptr null
    call:
        %error = call ptr {_function(function)}(ptr %frame)
        %succeeded = icmp eq ptr %error, null
        %kept = select i1 %succeeded, i64 %key, i64 %known
        store atomic i64 %kept, ptr %slot release, align 8
        ret ptr %error
    """)


def _native(body: str) -> Any:
    """An XLA_FFI_Handler, from the LLVM IR of its body."""
    return _immortal(compiled(f"define ptr @handler(ptr %frame) {{{body}}}", "handler"))


def _load(name: str, kind: str, structure: str, offset: int) -> str:
    return f"%{name}.at = getelementptr i8, ptr {structure}, i64 {offset}\n%{name} = load {kind}, ptr %{name}.at"


def _address(data: Any) -> str:
    return f"inttoptr (i64 {ctypes.addressof(_immortal(data))} to ptr)"


def _function(function: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(_immortal(function), c_void_p).value} to ptr)"


def _immortal(value: Any) -> Any:
    """Leaks an object. XLA's threads may still use it after Python has cleared its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class _Exit:
    """Keeps XLA out of Python from the end of the last `atexit` function, which is when `atexit` releases this object.

    Until then any of those functions may use attention, and JAX's own waits for side effects.
    """

    def __init__(self) -> None:
        self._process, self._last_mode = os.getpid(), _CALL

    def __call__(self) -> None:
        """Waits for the results that a finaliser could still read. Only the CPU calls handlers late."""
        if os.getpid() != self._process:  # a forked child has none of XLA's threads
            return
        cpu = xla_bridge.backends().get("cpu") if xla_bridge.backends_are_initialized() else None
        # If one device failed, the others would wait for it in their next collective.
        self._last_mode = _SKIP if cpu and cpu.device_count() > 1 else _FAIL
        for array in cpu.live_arrays() if cpu else ():
            with suppress(RuntimeError):
                array.block_until_ready()

    def __del__(self) -> None:
        _mode.value = self._last_mode
        while _mode.value != _CALL:
            time.sleep(0.001)  # before the first look too: passing the GIL makes the new mode visible
            if not _running.value:
                break


atexit.register(_Exit())
