import importlib

import pytest

from common.core.errors import UserError, reading, run_main
from common.core.loader import readable


def reader(gone=(), damaged=(), folder="."):
    def read(record):
        with reading(f"record {record}"):
            if record in gone:
                raise FileNotFoundError(2, "No such file", f"{folder}/{record}")
            return record // (record not in damaged)

    return read


def test_a_few_deleted_records_are_free_and_a_vanished_folder_is_not(capsys):
    assert list(readable(reader(gone=range(10), damaged=[11]), range(13), limit=1)) == [10, 12]
    assert capsys.readouterr().err.count("warning: skipping record") == 11
    with pytest.raises(UserError, match=r"record 11: .*No such file.*max_bad_records from 1"):
        list(readable(reader(gone=range(70)), range(100), limit=1))
    with pytest.raises(UserError, match="record 0"):
        list(readable(reader(gone=[0], folder="nowhere"), range(3), limit=0))


def test_a_missing_library_is_named_and_is_no_damaged_record():
    def read(record):
        with reading(f"record {record}"):
            importlib.import_module("no_such_decoder")

    with pytest.raises(SystemExit, match=r"no_such_decoder.*requirements\.txt"):
        run_main(lambda: list(readable(read, range(3), limit=10)))
