"""Moving one tensor between numpy and the GPU, through pinned memory."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver

from engine_cache.runtime.cuda import Stream, call
from engine_cache.runtime.memory import DeviceBuffer, PinnedBuffer, is_pinned

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Array = np.ndarray[Any, Any]

# One core copies at a fraction of the bus's speed, so large arrays are staged by several.
_COPY_THREADS = min(6, len(os.sched_getaffinity(0)))
_CHUNK_BYTES = 2**21
# A large output is lent in its pinned buffer. A caller who keeps many gets copies instead.
_LEND_BYTES, _MAX_LENT = 2**19, 3


@functools.cache
def _copiers(_pid: int) -> "ThreadPoolExecutor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_COPY_THREADS, "engine-cache-copy")


class Channel:
    """The buffers of one input or output. They grow to the largest shape that was used."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._device: DeviceBuffer | None = None
        self._pinned: PinnedBuffer | None = None
        self._lent: list[tuple[PinnedBuffer, weakref.ref[Array]]] = []
        self._uses = 0

    def device_address(self, size: int) -> int:
        if self._device is None or self._device.size < size:
            self._stream.synchronize()
            self._device = None  # freed first, so that both need not fit
            self._device = DeviceBuffer(self._stream.gpu, size)
        return self._device.address

    def pinned(self, size: int) -> PinnedBuffer:
        if self._pinned is None or self._pinned.size < size:
            self._pinned = PinnedBuffer(self._stream.gpu, size)
        return self._pinned

    def upload(self, array: Array) -> int:
        """Start a copy to the device. The stream must drain before the next upload."""
        size, stream = array.nbytes, self._stream.handle
        address = self.device_address(size)
        self._uses += 1
        # Pinning memory costs more than it saves on one copy, and a restart should be quick.
        if size and array.flags.c_contiguous and (self._uses == 1 or is_pinned(array)):
            call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, size, stream)
            return address
        pinned = self.pinned(size)
        staged = pinned.bytes(size).view(array.dtype).reshape(array.shape)
        if size < 2 * _CHUNK_BYTES or _COPY_THREADS < 2:
            np.copyto(staged, array)
            if size:
                call(driver.cuMemcpyHtoDAsync, address, pinned.address, size, stream)
            return address
        if array.flags.c_contiguous:
            array, staged = array.reshape(-1), staged.reshape(-1)
        row = size // len(array)
        step = max(1, _CHUNK_BYTES // row, -(-len(array) // (2 * _COPY_THREADS)))
        pool, starts = _copiers(os.getpid()), range(0, len(array), step)
        copies = [pool.submit(np.copyto, staged[i : i + step], array[i : i + step]) for i in starts]
        for start, copy in zip(starts, copies, strict=True):
            copy.result()  # each part goes over the bus while later ones are still being staged
            offset, length = start * row, min(step * row, size - start * row)
            call(
                driver.cuMemcpyHtoDAsync, address + offset, pinned.address + offset, length, stream
            )
        return address

    def download(self, address: int, size: int) -> Callable[[], Array]:
        """Start a copy to the host. Once the stream drains, the result gives the caller's bytes."""
        lent = self._lend(size) if size >= _LEND_BYTES else None
        data = self.pinned(size).bytes(size) if lent is None else lent
        if size and address != data.ctypes.data:  # TensorRT writes shapes on the host itself
            call(driver.cuMemcpyDtoHAsync, data.ctypes.data, address, size, self._stream.handle)
        return data.copy if lent is None else lambda: data

    def _lend(self, size: int) -> Array | None:
        free = next((item for item in self._lent if item[1]() is None), None)
        if free is None and len(self._lent) >= _MAX_LENT:
            return None
        self._lent = [item for item in self._lent if item is not free]
        buffer = free[0] if free and free[0].size >= size else PinnedBuffer(self._stream.gpu, size)
        data = buffer.bytes(size)
        self._lent.append((buffer, weakref.ref(data)))
        return data
