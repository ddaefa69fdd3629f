"""Random access to TFRecord files, with their checksums checked.

A record is its length (8 bytes), that length's CRC (4), the data, and the data's CRC (4). The `tfrecord`
package supplies the CRC and the protocol buffer; its own iterator can neither seek nor see damage.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tfrecord import TFRecordWriter, example_pb2

from common.core.errors import reading, require

MAX_RECORD_BYTES = 256 * 2**20
MEND = "download the file again, or delete it"


def _length(header: bytes) -> int:
    require(len(header) == 12, f"the file is cut short; {MEND}")
    require(TFRecordWriter.masked_crc(header[:8]) == header[8:], f"its length is corrupt; {MEND}")
    length = int.from_bytes(header[:8], "little")
    require(length <= MAX_RECORD_BYTES, f"{length:,} bytes is past the limit of {MAX_RECORD_BYTES >> 20} MiB a record")
    return length


@cache
def record_offsets(path: Path) -> np.ndarray:
    """Where each record starts, found by hopping from header to header. That is 8 bytes a record to keep."""
    offsets = [0]
    with reading(path), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        while offsets[-1] < size:
            with reading(f"record {len(offsets) - 1}"):
                offsets.append(offsets[-1] + 16 + _length(os.pread(file.fileno(), 12, offsets[-1])))
                require(offsets[-1] <= size, f"the file is cut short; {MEND}")
    return np.array(offsets[:-1], dtype=np.int64)


def first_checksum(path: Path) -> str:
    """The stored CRC of the first record: a cheap hash of the file's content."""
    with reading(f"{path}: record 0"), open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), 4, 12 + _length(file.read(12))).hex()


def read_features(path: Path, record: int, records_in_file: int) -> Any:
    """The feature map of one tf.Example."""
    offsets = record_offsets(path)
    require(
        len(offsets) == records_in_file,
        f"{path}: ends at record {len(offsets)}, but should have {records_in_file} records; {MEND}",
    )
    with reading(f"{path}: record {record}"), open(path, "rb") as file:
        file.seek(offsets[record])
        data = file.read(_length(file.read(12)))
        require(TFRecordWriter.masked_crc(data) == file.read(4), f"its data is corrupt; {MEND}")
        return example_pb2.Example.FromString(data).features.feature
