"""What is wrong or ambiguous is named, by line where it has one."""

import gzip

import pandas as pd
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data import limits
from tests.clinic import as_text, changed, clinic_rows, renamed, saved, without

ROWS = clinic_rows()
CLEAN = as_text(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
DOSES = [row | {"action": 250 * (index % 3)} for index, row in enumerate(ROWS)]
BLANK = dict.fromkeys(ROWS[0])
ALLOWED = [row | {"allowed_=watch": 1, "allowed_drug": 1, "allowed_rest": 1} for row in ROWS]

# Row i is on line i + 2. Rows 3 to 5 are the visits of p2.
CASES = {
    "empty reward": (
        changed(ROWS, 4, reward=None),
        'line 6: column "reward" is empty. Fill it in or remove episode "p2"',
    ),
    "empty action": (changed(ROWS, 4, action=" "), 'line 6: column "action" is empty'),
    "NA action": (changed(ROWS, 4, action="NA"), 'line 6: column "action" is "NA"'),
    "empty dose": (changed(DOSES, 4, action=None), 'line 6: column "action" is empty'),
    "empty id": (changed(ROWS, 4, episode=None), 'line 6: column "episode" is empty'),
    "empty step": (changed(ROWS, 4, step=None), 'line 6: column "step" is empty'),
    "empty flag": (changed(ROWS, 4, terminated=None), 'line 6: column "terminated" is empty'),
    "odd flag": (changed(ROWS, 4, terminated="maybe"), 'line 6: column "terminated" is "maybe"'),
    "stray word": (changed(ROWS, 4, obs_pressure="high"), 'line 6: column "obs_pressure" is "high", which is not a n'),
    "stray word among doses": (changed(DOSES, 4, action="lots"), 'line 6: column "action" is "lots"'),
    "stray word among flags": (changed(ROWS, 4, obs_smoker="ex"), 'line 6: column "obs_smoker" is "ex"'),
    "stray number": (changed(ROWS, 4, obs_ward=3), 'line 6: column "obs_ward" is "3", a number among words'),
    "infinity": (changed(ROWS, 4, reward="inf"), 'line 6: column "reward" is "inf"'),
    "two decimal marks": (changed(ROWS, 4, reward="0,5"), 'line 6: column "reward" is "0,5"'),
    "percentages": ([row | {"obs_smoker": "5%"} for row in ROWS], 'line 2: column "obs_smoker" is "5%"'),
    "units": ([row | {"obs_smoker": f"{at} kg"} for at, row in enumerate(ROWS)], "line 2: .* without a unit"),
    "lists": ([row | {"obs_smoker": [at, 0.5]} for at, row in enumerate(ROWS)], "line 2: .* one to a column"),
    "currency": ([row | {"reward": "$2.50"} for row in ROWS], "line 2: .* a currency"),
    "subtotal": (changed(changed(ROWS, 3, obs_ward="north"), 4, obs_ward="north Total"), "line 6: this is a totals"),
    "dates as features": ([row | {"obs_day": row["step"]} for row in ROWS], '"obs_day" holds dates'),
    "label in another case": (changed(ROWS, 4, action="Drug"), 'line 6: column "action" is "Drug", and "drug" else'),
    "empty column": ([row | {"obs_new": None} for row in ROWS], '"obs_new" is empty on every row'),
    "propensity 0": (changed(ROWS, 4, propensity=0), 'line 6: column "propensity" is "0"'),
    "propensity above 1": (changed(ROWS, 4, propensity=1.01), 'line 6: column "propensity" is "1.01"'),
    "repeated step": ([*ROWS, ROWS[4]], 'line 32: episode "p2" repeats step .* as on line 6'),
    "terminal in mid-episode": (changed(ROWS, 4, terminated=1), 'line 6: column "terminated" is "1", but later rows'),
    "totals row": ([*ROWS, BLANK | {"episode": "Total", "reward": 3}], "line 32: this is a totals row"),
    "full totals row": ([*ROWS, ROWS[0] | {"episode": "TOTAL:"}], "line 32: this is a totals row"),
    "units row": ([BLANK | {"obs_pressure": "mmHg"}, *ROWS], "line 2: .* units"),
    "full units row": ([dict.fromkeys(ROWS[0], "unit"), *ROWS], "line 2: .* units"),
    "repeated header": (CLEAN + CLEAN, 'line 32: column "reward" is "reward"'),
    "data above the header": (BODY.split("\n")[0] + "\n" + CLEAN, "line 1: this looks like data"),
    "long row": (CLEAN.replace("fine", "fine,thanks", 2).replace(",thanks", "", 1), "line 3: the row has 11 cell"),
    "short row": (CLEAN + "exported today\n", "line 32: the row has 1 cell"),
    "open quote": (CLEAN.replace("fine", '"fine', 1), "line 2: a quotation mark is not closed"),
    "open quote, closed later": (CLEAN.replace("fine", '"fine', 2), "line 2: a quotation mark is not closed"),
    "lines after blanks and breaks": (
        "Title\n\n" + as_text(changed(changed(ROWS, 0, note="a\nb"), 4, reward="x")).replace("\np1,", "\n\n,,\np1,", 1),
        'line 11: column "reward"',
    ),
    "impossible date": (changed(ROWS, 4, step="2024-02-30 10:00"), 'line 6: column "step" is "2024-02-30 10:00"'),
    "dates both ways": (changed(changed(ROWS, 0, step="13/01/2024"), 1, step="01/13/2024"), "line 3: .* another order"),
    "no episode": (renamed(ROWS, episode="patient"), '--column episode=NAME.*--one-step.*"patient"'),
    "no step": (renamed(ROWS, step="time"), '--column step=NAME.*"time"'),
    "no reward": (renamed(ROWS, reward="outcome"), '--column reward=NAME.*"outcome"'),
    "no word on ends": (without(ROWS, "terminated"), "--episode-end terminal or --episode-end timeout"),
    "doses": (DOSES, r"\(0, 250, 500\) could be discrete or continuous"),
    "few fractions": ([row | {"action": row["action"] / 1000} for row in DOSES], "--actions discrete"),
    "action and more": (renamed(ROWS, note="action_note"), "--column action=NAMES"),
    "two reward columns": (renamed(ROWS, note="Reward "), 'two columns "reward" and "Reward"'),
    "unknown regime": (renamed(ROWS, note="regime"), 'line 2: column "regime" is "fine"'),
    "group changes": (renamed(changed(ROWS, 4, note="b"), note="group"), 'line 6: column "group" is "b"'),
    "action not allowed": (changed(ALLOWED, 4, action="drug", allowed_drug=0), 'line 6: column "allowed_drug" is "0"'),
    "allowed column missing": (without(ALLOWED, "allowed_rest"), 'the action "rest" is allowed'),
    "header only": (HEADER, "header but no rows"),
    "header and blank lines": (HEADER + "\n\n", "header but no rows"),
    "empty": ("", "is empty"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_named(case, tmp_path):
    content, message = CASES[case]
    with pytest.raises(jo.InputError, match=f"^{tmp_path}/log.csv.*{message}"):
        jo.load_dataset(saved(tmp_path / "log.csv", content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"rewards": "x"}}, 'Did you mean "reward"'),
        ({"columns": {"obs": "obs_*,age"}}, 'no column "age"'),
        ({"columns": {"obs": "obs_*,reward"}}, "cannot also be an observation"),
        ({"columns": {"reward": "obs_*"}}, "no column for"),
        ({"columns": {"reward": "reward,propensity"}}, "takes one column"),
        ({"categorical": "obs_typo"}, 'no column "obs_typo"'),
        ({"actions": "continuous"}, 'line 2: column "action"'),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(jo.InputError, match=message):
        jo.load_dataset(saved(tmp_path / "log.csv", CLEAN), **options)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
@pytest.mark.parametrize("rows_before", [0, 20_000])
def test_other_encodings_are_named(encoding, rows_before, tmp_path):
    (tmp_path / "log.csv").write_text("obs,action,reward\n" + "a,b,1\n" * rows_before + "è,b,1\n", encoding)
    with pytest.raises(jo.InputError, match="not UTF-8"):
        jo.load_dataset(tmp_path / "log.csv", one_step=True)


def test_day_and_month_are_never_guessed(tmp_path):
    text = "episode,step,obs,action,reward,terminated\na,01/02/2024,0,x,1,0\na,02/01/2024,0,x,2,0\n"
    path = saved(tmp_path / "log.csv", text)
    with pytest.raises(jo.InputError, match="--date-order"):
        jo.load_dataset(path)
    assert jo.load_dataset(path, date_order="dmy").rewards.tolist() == [2, 1]
    assert jo.load_dataset(path, date_order="mdy").rewards.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("feature", "reward", "decimal", "expected"),
    [
        ("7", "1,250", None, None),
        ("7", "1.250", None, None),
        ("7", "1,250", "comma", 1.25),
        ("7", "1,250", "point", 1250),
        ("0,5", "1,250", None, 1.25),
        ("0,5", "1.250", None, 1250),
        ("0.5", "1.250", None, 1.25),
    ],
)
def test_a_mark_before_three_digits_is_settled_by_other_columns(feature, reward, decimal, expected, tmp_path):
    path = saved(tmp_path / "log.csv", f"obs;action;reward\n{feature};x;{reward}\n")
    if expected is None:
        with pytest.raises(jo.InputError, match=r"line 2: .*--decimal"):
            jo.load_dataset(path, one_step=True)
    else:
        assert jo.load_dataset(path, one_step=True, decimal=decimal).rewards.tolist() == [expected]


def test_an_unlabelled_totals_row_is_found_by_its_sums(tmp_path):
    rows = [{"obs": 1.5 * index, "action": index % 2, "reward": index % 3} for index in range(12)]
    total = {column: sum(row[column] for row in rows) for column in rows[0]}
    with pytest.raises(jo.InputError, match="line 14: this is a totals row"):
        jo.load_dataset(saved(tmp_path / "log.csv", [*rows, total]), one_step=True, actions="discrete")


def test_frames_and_json_lines_name_their_rows(tmp_path):
    frame = pd.DataFrame(changed(ROWS, 4, reward=None))
    with pytest.raises(jo.InputError, match=r'row 4 \(counting from 0\): column "reward" is empty'):
        jo.load_dataset(frame)
    with pytest.raises(jo.InputError, match='line 6: column "reward" is empty'):
        jo.load_dataset(
            saved(tmp_path / "log.jsonl", "\n" + frame.to_json(orient="records", lines=True, date_format="iso"))
        )


def test_a_pandas_column_of_mixed_types_matters_only_if_it_is_used():
    assert jo.load_dataset(pd.DataFrame(changed(ROWS, 4, note=7))).steps == len(ROWS)
    with pytest.raises(jo.InputError, match=r'row 4 .* "obs_pressure" is "high"'):
        jo.load_dataset(pd.DataFrame(changed(ROWS, 4, obs_pressure="high")))


def test_a_spreadsheet_is_told_how_to_be_saved(tmp_path):
    with pytest.raises(jo.InputError, match="CSV UTF-8"):
        jo.load_dataset(saved(tmp_path / "log.xlsx", ""), one_step=True)


def test_limits_on_categories_and_columns(tmp_path):
    rows = [{"obs": f"u{index}", "action": "x", "reward": 0} for index in range(limits.MAX_CATEGORIES + 1)]
    assert jo.load_dataset(saved(tmp_path / "a.csv", rows[:-1]), one_step=True).observation_size == 1000
    with pytest.raises(jo.InputError, match="1,001 different labels; the limit is 1,000"):
        jo.load_dataset(saved(tmp_path / "b.csv", rows), one_step=True)
    wide = [{f"obs_{index}": 0 for index in range(limits.MAX_COLUMNS)} | rows[0]]
    with pytest.raises(jo.InputError, match="10,003 columns; the limit is 10,000"):
        jo.load_dataset(saved(tmp_path / "c.csv", wide), one_step=True)


def test_a_table_larger_than_memory_allows_is_refused_even_if_compressed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: len(CLEAN) - 10)
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for path in (saved(tmp_path / "log.csv", CLEAN), tmp_path / "log.csv.gz"):
        with pytest.raises(jo.InputError, match="quarter of this machine's memory"):
            jo.load_dataset(path)
