"""Write columns as a table, in the format that the file's name says."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from jaxrl_offline.data.io.formats import TABLE_FORMATS, compression_of, table_format
from jaxrl_offline.data.io.saving import appearing_whole
from jaxrl_offline.data.io.tables.cells import FORMULA_STARTS
from jaxrl_offline.data.io.tables.streams import ARROW_CODECS
from jaxrl_offline.errors import InputError


def check_table_name(path: Path) -> None:
    """Refuse a file name that says no format or compression in which a table can be written."""
    if table_format(path) is None or compression_of(path) not in (None, *ARROW_CODECS):
        raise InputError(
            f"{path}: a table's name must end in {', '.join(TABLE_FORMATS)}, with {', '.join(ARROW_CODECS)} after it "
            "to compress it."
        )


def write_table(columns: Mapping[str, Any] | pa.Table, path: Path) -> None:
    """Write the columns to `path`, where the file appears whole or not at all."""
    check_table_name(path)
    table, kind, codec = pa.table(columns), table_format(path), ARROW_CODECS.get(compression_of(path) or "")
    with appearing_whole(path) as draft, pa.output_stream(draft, compression=codec) as stream:
        if kind == "parquet":
            pa.parquet.write_table(table, stream)
        elif kind == "jsonl":
            for batch in table.to_batches(4096):
                stream.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in batch.to_pylist()).encode())
        else:
            names = _kept_as_text(pa.array(table.column_names)).to_pylist()
            safe = pa.table([_kept_as_text(cells) for cells in table.columns], names=names)
            pa.csv.write_csv(safe, stream, pa.csv.WriteOptions(delimiter="\t" if kind == "tsv" else ","))


def _kept_as_text(cells: Any) -> Any:
    """Put an apostrophe before a label such as =A1, which a spreadsheet would run as a formula even in quotes."""
    if cells.type != pa.string():
        return cells
    starts = "".join(f"\\{start}" for start in FORMULA_STARTS)
    return pc.replace_substring_regex(cells, f"^([{starts}])", r"'\1", max_replacements=1)
