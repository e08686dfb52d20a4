"""Refuse the rows of totals that spreadsheets add, which would pass for decisions with huge rewards."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from jaxrl_offline.data.io.tables.table import Table, as_mask

_SUM_WORDS = r"(grand |sub|sub-)?totals?|totale|totaal|sum|summe|gesamt(ergebnis)?"
_MEAN_WORDS = r"average|mean|overall"
_ADVICE = "this is a totals row, not a decision. Remove it."


def refuse_labelled_totals(table: Table, first_column: str, ids: Sequence[str], labels: Sequence[str]) -> None:
    """Refuse a row that is labelled as a total: in the first column, among `ids`, or among the words in `labels`."""
    worded = [column for column in labels if any(map(str.isalpha, table.cell(0, column)))]
    for column in filter(table.is_text, dict.fromkeys([first_column, *ids, *worded])):
        # "Total" and "average" can be real labels or notes, but those recur.
        words = _SUM_WORDS if column in labels else f"{_SUM_WORDS}|{_MEAN_WORDS}"
        rows = _rows_like(table, column, rf"^\s*({words})(:|\s*\(.*\)| g.n.ral)?\s*$")
        alone = rows.size == 1 and (rows[0] == table.rows - 1 or column not in labels)
        if alone or (rows.size and column in ids):
            raise table.error(rows[0], _ADVICE)
        # A spreadsheet puts "north Total" under the rows of "north".
        for row in _rows_like(table, column, rf"\S ({_SUM_WORDS})\s*$")[:100]:
            cell = table.cell(row, column)
            below_its_rows = row and cell.rpartition(" ")[0] == table.cell(row - 1, column)
            if below_its_rows and pc.sum(pc.equal(table.columns[column], table.columns[column][row])).as_py() == 1:
                raise table.error(row, _ADVICE)


def refuse_sums(table: Table, rewards: np.ndarray, features: Sequence[np.ndarray]) -> None:
    """Refuse an unlabelled total, which holds the sum of the other rows in its reward and every numeric feature."""

    def sums(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return np.isclose(values, np.nansum(values) - values, rtol=1e-4, atol=0)

    rewards = np.nan_to_num(rewards)
    if np.count_nonzero(rewards) < 5:
        return
    suspects = sums(rewards) & (rewards != 0)
    if suspects.any():
        informative = [values for values in features if np.count_nonzero(np.nan_to_num(values)) >= 5]
        for values in informative:
            suspects &= sums(values) | np.isnan(values)
        if suspects.any() and (
            informative or (np.abs(rewards[suspects]) > 3 * np.abs(rewards[~suspects]).max(initial=0)).all()
        ):
            raise table.error(int(suspects.argmax()), _ADVICE)


def _rows_like(table: Table, column: str, pattern: str) -> np.ndarray:
    return np.flatnonzero(as_mask(pc.match_substring_regex(table.columns[column], pattern, ignore_case=True)))
