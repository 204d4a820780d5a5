"""Writes the launch record. docs/launch-record.md defines the format."""

import struct
import zlib
from collections.abc import Callable, Sequence

from jax_cutlass._src.kernels.binary import Binary
from jax_cutlass._src.kernels.source import Source, kernel_source
from jax_cutlass._src.launch.params import Launch, TensorMap, pack

_MAGIC = b"JCLR"
_FORMAT_VERSION = 2


def launch_record(
    buffer_bytes: Sequence[int],
    launches: Sequence[Launch],
    arch: str,
    compile_kernel: Callable[[Source, str], Binary],
) -> bytes:
    body = [_words(len(buffer_bytes)), struct.pack(f"<{len(buffer_bytes)}Q", *buffer_bytes)]
    body.append(_words(len(launches)))
    for launch in launches:
        source = kernel_source(launch.kernel)
        binary = compile_kernel(source, arch)
        params, slots, tensor_maps = pack(launch.params)
        body += [
            binary.digest,
            _blob(source.name.encode()),
            _blob(arch.encode()),
            _words(*launch.grid, launch.kernel.threads, 4 * launch.shared_floats),
            _blob(params),
            _words(len(slots)),
            *(_words(*slot) for slot in slots),
            _words(len(tensor_maps)),
            *(_tensor_map(*place) for place in tensor_maps),
            _words(binary.size),
            _blob(binary.compressed),
        ]
    rest = b"".join(body)
    return _MAGIC + _words(_FORMAT_VERSION, zlib.crc32(rest)) + rest


def _tensor_map(offset: int, recipe: TensorMap) -> bytes:
    head = _words(offset, recipe.buffer, recipe.element_type, recipe.swizzle, *recipe.box)
    return head + struct.pack("<9Q", *recipe.extents, *recipe.strides)


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


def _blob(data: bytes) -> bytes:
    return _words(len(data)) + data
