"""XLA's foreign function interface through ctypes. The structures follow jaxlib's `include/xla/ffi/api/c_api.h`.

XLA only ever appends to a structure, so each stops at the last field that is used here.
"""

from __future__ import annotations

import ctypes
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

_VERSION = 0, 1
_METADATA_EXTENSION = 1
_COMMAND_BUFFER_COMPATIBLE = 1  # XLA may capture the handler's launches in a CUDA graph
_INVALID_ARGUMENT, INTERNAL = 3, 13
INITIALIZE = 2  # the stage that every call of a program goes through before the first one executes


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, /, **fields: Any) -> Any:
    return _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


_Version = _extensible("XLA_FFI_Api_Version", major_version=c_int32, minor_version=c_int32)
_Metadata = _struct("XLA_FFI_Metadata", struct_size=c_size_t, api_version=_Version, traits=c_uint32)
_Extension = _struct("XLA_FFI_InternalExtension", struct_size=c_size_t, type=c_int32, next=c_void_p)
_MetadataExtension = _struct("XLA_FFI_Metadata_Extension", extension_base=_Extension, metadata=POINTER(_Metadata))
ErrorArguments = _extensible("XLA_FFI_Error_Create_Args", message=c_char_p, errc=c_int32)
_StreamArguments = _extensible("XLA_FFI_Stream_Get_Args", ctx=c_void_p, stream=c_void_p)
OrdinalArguments = _extensible("XLA_FFI_DeviceOrdinal_Get_Args", ctx=c_void_p, device_ordinal=c_int32)
Api = _extensible(
    "XLA_FFI_Api",
    api_version=_Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=CFUNCTYPE(c_void_p, POINTER(ErrorArguments)),
    unused=c_void_p * 3,
    XLA_FFI_Stream_Get=CFUNCTYPE(c_void_p, POINTER(_StreamArguments)),
    also_unused=c_void_p * 12,
    XLA_FFI_DeviceOrdinal_Get=CFUNCTYPE(c_void_p, POINTER(OrdinalArguments)),
)
_Buffer = _extensible("XLA_FFI_Buffer", dtype=c_int32, data=c_size_t, rank=c_int64, dims=POINTER(c_int64))
# XLA_FFI_Rets has the same layout.
_Buffers = _extensible("XLA_FFI_Args", size=c_int64, types=c_void_p, args=POINTER(POINTER(_Buffer)))
ByteSpan = _struct("XLA_FFI_ByteSpan", ptr=c_void_p, len=c_size_t)
Attributes = _extensible(
    "XLA_FFI_Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=POINTER(POINTER(ByteSpan))
)
CallFrame = _extensible(
    "XLA_FFI_CallFrame", api=POINTER(Api), ctx=c_void_p, stage=c_int32, args=_Buffers, rets=_Buffers, attrs=Attributes
)


class _XlaError(Exception):
    """Its argument is the address of an error from XLA, which the handler hands back."""


class Frame:
    """One call from XLA, which has a single attribute, a string."""

    def __init__(self, frame: Any):
        self._frame = frame

    def attribute(self) -> bytes:
        span = self._frame.attrs.attrs[0][0]
        return ctypes.string_at(span.ptr, span.len)

    def addresses(self) -> list[int]:
        """Those of the operands, and then those of the results."""
        lists = self._frame.args, self._frame.rets
        return [buffer[0].data for each in lists for buffer in each.args[: each.size]]

    def last_result_size(self) -> int:
        """The extent of the last result, which has one axis."""
        results = self._frame.rets
        return results.args[results.size - 1][0].dims[0]

    def stream(self) -> int:
        return self._ask(self._frame.api[0].XLA_FFI_Stream_Get, _StreamArguments).stream or 0

    def device_ordinal(self) -> int:
        return self._ask(self._frame.api[0].XLA_FFI_DeviceOrdinal_Get, OrdinalArguments).device_ordinal

    def _ask(self, function: Callable[[Any], int | None], structure: Any) -> Any:
        arguments = structure(ctypes.sizeof(structure), None, self._frame.ctx)
        if error := function(arguments):
            raise _XlaError(error)
        return arguments


def answer(handler: Callable[[Frame], None], frame: Any) -> int | None:
    """Runs a handler on a `CallFrame`. Returns the address of an error for XLA, if it raises."""
    try:
        if not _answer_metadata_query(frame):
            handler(Frame(frame))
    except _XlaError as error:
        return error.args[0]
    except BaseException as error:
        return _as_xla_error(frame, error)
    return None


def _answer_metadata_query(frame: Any) -> bool:
    """Answers the call with which XLA learns about a new handler. Returns False for any other call."""
    extension = frame.extension_start and _MetadataExtension.from_address(frame.extension_start)
    if not extension or extension.extension_base.type != _METADATA_EXTENSION:
        return False
    metadata = extension.metadata[0]
    metadata.api_version.major_version, metadata.api_version.minor_version = _VERSION
    metadata.traits = _COMMAND_BUFFER_COMPATIBLE
    return True


def _as_xla_error(frame: Any, error: BaseException) -> int:
    is_callers = isinstance(error, ValueError)
    message = str(error) if is_callers else "".join(traceback.format_exception(error))
    arguments = ErrorArguments(ctypes.sizeof(ErrorArguments), None, message.encode(errors="replace"))
    arguments.errc = _INVALID_ARGUMENT if is_callers else INTERNAL
    return frame.api[0].XLA_FFI_Error_Create(arguments)
