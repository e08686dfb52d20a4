"""A small table with what real ones have: text ids, timestamps, categories, empty cells and labelled actions."""

import csv
from datetime import datetime, timedelta
from io import StringIO

import numpy as np

WARDS = ("crèche", "north", "south")
TREATMENTS = ("=watch", "drug", "rest")


def clinic_rows(patients=12, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for patient in range(patients):
        length = 1 + patient % 4
        for visit in range(length):
            rows.append(
                {
                    "episode": f"p{patient}",
                    "step": datetime(2024, 1, 5, 9, 30) + timedelta(days=11 * visit, hours=patient),
                    "obs_pressure": None if len(rows) % 7 == 3 else round(rng.normal(1000, 900), 2),
                    "obs_ward": None if len(rows) % 11 == 5 else WARDS[rng.integers(3)],
                    "obs_smoker": int(rng.integers(2)),
                    "action": TREATMENTS[rng.integers(3)],
                    "reward": round(rng.normal(), 2),
                    "propensity": 0.25,
                    "terminated": int(visit == length - 1 and patient % 3 > 0),
                    "note": "fine",
                }
            )
    return rows


def as_text(rows, separator=",", spell=lambda column, value: value, **dialect):
    text = StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n", **dialect)
    writer.writerow(rows[0])
    writer.writerows([None if value is None else spell(*(key, value)) for key, value in row.items()] for row in rows)
    return text.getvalue()


def saved(path, content):
    path.write_text(content if isinstance(content, str) else as_text(content), encoding="utf-8", newline="")
    return path


def changed(rows, index, **cells):
    return [row | cells if at == index % len(rows) else row for at, row in enumerate(rows)]


def without(rows, *columns):
    return [{key: value for key, value in row.items() if key not in columns} for row in rows]


def renamed(rows, **names):
    return [{names.get(key, key): value for key, value in row.items()} for row in rows]
