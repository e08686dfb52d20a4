"""Files that are damaged, or made to exhaust the memory, get one line. Bugs are not blamed on the file."""

import bz2
import gzip
import json
import lzma
import threading
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data import limits
from jaxrl_offline.data.io import arrays
from jaxrl_offline.data.io.tables import delimited, typed
from jaxrl_offline.data.io.tables.new_rows import NewRows
from jaxrl_offline.data.options import DataOptions
from tests.logs import random_arrays

HEADER = b"obs,action,reward\n"
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BYTES", 1_000_000)


def assert_refused(path, message):
    with pytest.raises(jo.InputError, match=message):
        jo.load_dataset(path, one_step=path.suffix not in (".npz", ".h5"))


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl", "log.csv.gz", "log.jsonl.zst"])
def test_an_endless_line(name, tmp_path):
    path = tmp_path / name
    path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(b"a" * 9_000_000))
    assert_refused(path, "a line is longer than 4 MB")


@pytest.mark.parametrize("suffix", [*COMPRESSORS, ".zip"])
def test_a_compressed_table_that_expands_without_bound(suffix, tmp_path, small_limit):
    path, rows = tmp_path / f"log.csv{suffix}", b"1,a,1\n" * 50_000
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("log.csv", HEADER + rows * 40)
    else:
        path.write_bytes(COMPRESSORS[suffix](HEADER) + COMPRESSORS[suffix](rows) * 40)
    assert_refused(path, "more than 100 times what it takes on disk")


def test_arrays_and_columns_that_expand_without_bound(tmp_path, small_limit):
    zeros = np.zeros(1_000_000, np.uint8)
    np.savez_compressed(tmp_path / "log.npz", **dict.fromkeys(random_arrays(), zeros))
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for key in random_arrays():
            file.create_dataset(key, (1,), "f4", maxshape=(None,), chunks=(1_000_000,))
    pa.parquet.write_table(pa.table(dict.fromkeys(["obs", "action", "reward"], zeros)), tmp_path / "rows.parquet")
    text = {"obs": ["a" * 5000] * 1000, "action": ["a"] * 1000, "reward": [1] * 1000}
    pa.parquet.write_table(pa.table(text), tmp_path / "text.parquet")
    (tmp_path / "sparse.jsonl").write_text(json.dumps(dict.fromkeys(range(900), 1)) + "\n{}" * 5000)
    for path in tmp_path.iterdir():
        assert_refused(path, "more than 100 times what it takes on disk")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("deep.jsonl", '{"a":' * 400 + "1" + "}" * 400, "less nesting"),
        ("key.jsonl", json.dumps({"k" * 100_000: [0] * 9000}), "shorter keys"),
        ("blank.csv", "obs,action,reward" + ",x" * 5000 + "\n" * 100_000, "most of its lines are empty"),
        ("blank.jsonl", "\n" * 2_000_000, "more than 1,048,576 empty rows"),
    ],
    ids=lambda value: value[:12],
)
def test_small_files_that_would_make_many_cells(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    assert_refused(tmp_path / name, message)


def test_arrows_threads_never_hold_a_python_function(tmp_path, monkeypatch):
    """A thread that drops one while Python exits aborts the process."""
    released_by, options = [], pa.csv.ParseOptions

    class Watched:
        def __init__(self, function):
            self.function = function

        def __call__(self, row):
            return self.function(row)

        def __del__(self):
            released_by.append(threading.get_ident())

    def watched(invalid_row_handler=None, **others):
        return options(invalid_row_handler=invalid_row_handler and Watched(invalid_row_handler), **others)

    monkeypatch.setattr(pa.csv, "ParseOptions", watched)
    (tmp_path / "log.csv").write_bytes(HEADER + b"1,a,1\n" * 500 + b"1,a,1,1\n")
    for _ in range(40):
        assert_refused(tmp_path / "log.csv", "line 502: the row has 4 cell")
    assert set(released_by) == {threading.get_ident()}


def test_a_blank_misfit_after_the_first_block_loses_and_repeats_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_LINE_BYTES", 256)
    rows = [b"%d,a,0\n" % row for row in range(200)]
    (tmp_path / "log.csv").write_bytes(HEADER + b"".join([*rows[:150], b" \n", *rows[150:]]))
    log = jo.load_dataset(tmp_path / "log.csv", one_step=True)
    assert (sorted(log.observations[:, 0]), log.reading.skipped) == (list(range(200)), ("1 empty row(s)",))


def test_a_bug_is_not_reported_as_a_damaged_file(tmp_path, monkeypatch):
    def bug(*_):
        raise pa.ArrowInvalid("a bug")

    np.savez(tmp_path / "log.npz", **random_arrays())
    pa.parquet.write_table(pa.table({"obs": [1]}), tmp_path / "log.parquet")
    monkeypatch.setattr(arrays, "assemble", bug)
    monkeypatch.setattr(typed, "_flattened", bug)
    for path in tmp_path.iterdir():
        with pytest.raises(pa.ArrowInvalid, match=r"^a bug$"):
            jo.load_dataset(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", ["observations", "next_observations", "actions", "rewards"])
def test_huge_values_raise_no_numpy_warning(key):
    log = random_arrays("continuous")
    log[key][::2], log[key][1::2] = 3.4e38, -3.4e38
    buffer = jo.load_dataset(log, actions="continuous")
    assert jo.inspect(buffer)["steps"] == 120
    NewRows({"obs": log["observations"]}, buffer.scaling, DataOptions()).read_and_report()
    with pytest.raises(jo.InputError, match="finite in float32"):
        jo.load_dataset(log | {"first_rewards": [1e300]}, actions="continuous")
