"""Shrinks the GPU code in a shared library to what one kind of GPU can use.

A library keeps its kernels in fat binaries, each with an entry for every architecture. `nvprune`
does not take shared libraries, so the other entries are zeroed, which then compress to nothing.
"""

import re
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import zstandard

SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
HEADER_BYTES = 16
PTX, CUBIN = 1, 2


class Entry(NamedTuple):
    kind: int
    architecture: int
    start: int
    """Of its header."""
    payload: slice
    compressed_bytes: int


def slim(library: Path, architecture: int, ptx_version: tuple[int, int]) -> None:
    """Keeps the machine code for `architecture` untouched, or else the PTX that it can compile.

    A driver refuses PTX that is marked as newer than itself, so that is marked as `ptx_version`.
    """
    subprocess.run(["strip", "--strip-unneeded", library], check=True)
    data = bytearray(library.read_bytes())
    for start in [found.start() for found in re.finditer(re.escape(SIGNATURE), data)]:
        entries = list(_entries(data, start))
        native = [e for e in entries if (e.kind, e.architecture) == (CUBIN, architecture)]
        portable = [e for e in entries if e.kind == PTX and e.architecture <= architecture]
        kept = native or sorted(portable, key=lambda entry: entry.architecture)[-1:]
        for entry in entries:
            if entry not in kept:
                data[entry.payload] = bytes(len(data[entry.payload]))
        if kept and not native:
            _relabel(data, start, kept[0], ptx_version)
    library.write_bytes(data)


def _entries(data: bytearray, start: int) -> Iterator[Entry]:
    at = start + HEADER_BYTES
    end = at + struct.unpack_from("<Q", data, start + 8)[0]
    while at < end <= len(data):
        kind, _, header_bytes, size, compressed_bytes = struct.unpack_from("<HHIQI", data, at)
        if kind not in (PTX, CUBIN):
            return
        (architecture,) = struct.unpack_from("<I", data, at + 28)
        payload = slice(at + header_bytes, at + header_bytes + size)
        yield Entry(kind, architecture, at, payload, compressed_bytes)
        at = payload.stop


def _relabel(data: bytearray, start: int, entry: Entry, version: tuple[int, int]) -> None:
    """The relabelled PTX becomes the only entry, and so may use the room of the zeroed ones."""
    (room,) = struct.unpack_from("<Q", data, start + 8)
    header = data[entry.start : entry.payload.start]
    text = zstandard.decompress(bytes(data[entry.payload][: entry.compressed_bytes]))
    text = re.sub(rb"\.version \d+\.\d+", b".version %d.%d" % version, text, count=1)
    for level in 3, 12, 19:
        payload = zstandard.compress(text, level)
        size = len(payload) + -len(payload) % 8
        if len(header) + size <= room:
            break
    else:
        raise ValueError(f"the relabelled PTX at byte {start} does not fit")
    struct.pack_into("<QI", header, 8, size, len(payload))
    struct.pack_into("<HH", header, 24, version[1], version[0])
    struct.pack_into("<Q", data, start + 8, len(header) + size)
    first = start + HEADER_BYTES
    data[first : first + room] = (header + payload).ljust(room, b"\0")
