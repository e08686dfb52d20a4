"""A table gives the same log however it was saved."""

import bz2
import csv
import gzip
import json
import lzma
import random
import unicodedata
import zipfile
from datetime import UTC, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_offline as jo
from tests.clinic import as_text, clinic_rows, saved, without
from tests.logs import assert_same_log

ROWS = clinic_rows()
CLEAN = as_text(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return jo.load_dataset(saved(tmp_path_factory.mktemp("clean") / "log.csv", CLEAN))


def floats(spell, separator=","):
    return as_text(ROWS, separator, lambda column, value: spell(value) if isinstance(value, float) else value)


def cells(columns, spell):
    return as_text(ROWS, spell=lambda column, value: spell(value) if column in columns else value)


def dates(form):
    return cells(["step"], lambda time: time.strftime(form))


def in_varying_zones(time):
    return time.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=time.day % 12 - 6)))


FLAGS = ["terminated", "obs_smoker"]
SPELLINGS = {
    "semicolons": as_text(ROWS, ";"),
    "tabs": as_text(ROWS, "\t"),
    "bars": as_text(ROWS, "|"),
    "decimal commas": floats(lambda x: str(x).replace(".", ","), ";"),
    "quoted decimal commas": floats(lambda x: str(x).replace(".", ",")),
    "thousands commas": floats(lambda x: f"{x:,.2f}"),
    "thousands points": floats(lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")), ";"),
    "thousands spaces": floats(lambda x: f"{x:,.2f}".translate(str.maketrans(",.", "\xa0,")), ";"),
    "exponents": floats(lambda x: f"{x:E}"),
    "typographic minus": floats(lambda x: str(x).replace("-", "\u2212")),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 5),
    "no last line end": CLEAN.rstrip(),
    "capitals and spaces": HEADER.upper().replace(",", " , ").replace("_", " ") + "\n" + BODY,
    "spaces after commas": CLEAN.replace(",", ", "),
    "all quoted": as_text(ROWS, quoting=csv.QUOTE_ALL),
    "one decomposed accent": CLEAN.replace("è", unicodedata.normalize("NFD", "è"), 1),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,,,,,,,\n,,\n", 3) + ",,,,,,,,,\n\n",
    "title": 'Visits, "reward" study\n\nExported by,admin\n' + CLEAN,
    "padded title": "Visits;;;;;;;;;\n;;;;;;;;;\n" + as_text(ROWS, ";"),
    "separator line": "sep=;\n" + as_text(ROWS, ";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "line break in a note": CLEAN.replace("fine", '"well,\nnow"', 2),
    "NA for empty": CLEAN.replace(",,", ",NA,").replace(",,", ",NA,"),
    "true and false": cells(FLAGS, lambda flag: str(bool(flag)).upper()),
    "yes and no": cells(FLAGS, lambda flag: ["no", "Yes"][flag]),
    "flags as floats": cells(FLAGS, float),
    "day first": dates("%d/%m/%Y %H:%M"),
    "month first, 12 hours": dates("%m/%d/%y %I:%M:%S %p"),
    "dots": dates("%d.%m.%Y"),
    "month names": dates("%b %d, %Y %H:%M"),
    "weekdays": dates("%A, %B %d, %Y"),
    "SAS": dates("%d%b%Y:%H:%M:%S"),
    "year first with slashes": dates("%Y/%m/%d"),
    "ISO with zones": cells(["step"], lambda time: in_varying_zones(time).isoformat()),
    "nanoseconds": cells(["step"], lambda time: 1_700_000_000_000_000_000 + time.toordinal()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_delimited_text(spelling, clean, tmp_path):
    assert_same_log(jo.load_dataset(saved(tmp_path / "a [1]'s.CSV", SPELLINGS[spelling])), clean)


def zipped(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("log.csv", content)


JSON_LINES = "".join(json.dumps(row, default=str) + "\n" for row in ROWS)
WRITERS = {
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    "log.tsv.bz2": lambda path: path.write_bytes(bz2.compress(as_text(ROWS, "\t").encode())),
    "log.csv.xz": lambda path: path.write_bytes(lzma.compress(CLEAN.encode())),
    "log.csv.zst": lambda path: path.write_bytes(pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
    "log.csv.zip": lambda path: zipped(path, CLEAN),
    "log.jsonl": lambda path: saved(path, "\ufeff" + JSON_LINES.replace("\n", "\r\n\n").replace("null", "NaN")),
    "log.jsonl.gz": lambda path: path.write_bytes(gzip.compress(JSON_LINES.encode())),
    "log.parquet": lambda path: pa.parquet.write_table(pa.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats(name, clean, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_same_log(jo.load_dataset(tmp_path / name), clean)


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_off_file_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(jo.InputError, match=r"cut off|not a whole JSON object"):
        jo.load_dataset(path)


FRAMES = {
    "pandas": lambda: pd.DataFrame(ROWS),
    "pandas, typed": lambda: (
        pd.DataFrame(ROWS).astype({"obs_ward": "category", "terminated": bool}).set_index("episode")
    ),
    "polars": lambda: pl.DataFrame(ROWS),
    "polars, typed": lambda: pl.DataFrame(ROWS).cast(
        {"action": pl.Categorical, "step": pl.Date, "obs_smoker": pl.Boolean}
    ),
    "records": lambda: ROWS,
    "arrow": lambda: pa.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("frame", FRAMES)
def test_frames(frame, clean):
    assert_same_log(jo.load_dataset(FRAMES[frame]()), clean)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_lists_and_records_become_columns(suffix, tmp_path):
    rows = [{"state": {"at": [i, 2.5], "room": "a"}, "action": "go", "reward": i} for i in range(3)]
    if suffix == ".jsonl":
        saved(path := tmp_path / "log.jsonl", "\n".join(map(json.dumps, rows)))
    else:
        pa.parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "log.parquet")
    log = jo.load_dataset(path, one_step=True, columns={"obs": "state"})
    assert jo.inspect(log)["observation_columns"] == ["state_at_0", "state_at_1", "state_room"]
    assert sorted(log.observations.tolist()) == [[0, 2.5, 0], [1, 2.5, 0], [2, 2.5, 0]]


@given(st.integers(0, 10**6), st.integers(3, 15), st.booleans())
def test_shuffling_rows_and_columns_changes_nothing(tmp_path_factory, seed, patients, one_step):
    rows, folder, rng = clinic_rows(patients, seed), tmp_path_factory.mktemp("shuffle"), random.Random(seed)
    rows = without(rows, "episode") if one_step and seed % 2 else rows
    names = rng.sample(list(rows[0]), len(rows[0]))
    shuffled = [{name: row[name] for name in names} for row in rng.sample(rows, len(rows))]
    log = jo.load_dataset(saved(folder / "a.csv", rows), one_step=one_step)
    other = jo.load_dataset(saved(folder / "b.csv", shuffled), one_step=one_step)
    assert_same_log(log, other)
    assert log.schema == other.schema
    assert log.rewards.sum() == pytest.approx(sum(row["reward"] for row in rows), abs=1e-4)


def test_a_clean_table_is_read_as_written(clean):
    np.testing.assert_array_equal(clean.rewards, np.float32([row["reward"] for row in ROWS]))
    np.testing.assert_array_equal(clean.observations[:, 0], np.float32([row["obs_pressure"] for row in ROWS]))
    wards = clean.schema.observations[2].categories
    assert [None if np.isnan(code) else wards[int(code)] for code in clean.observations[:, 2]] == [
        row["obs_ward"] for row in ROWS
    ]
    assert [clean.action_space.names[code] for code in clean.actions] == [row["action"] for row in ROWS]
    assert clean.terminated.tolist() == [row["terminated"] for row in ROWS]
    assert clean.episode_lengths.tolist() == [1, 2, 3, 4] * 3
