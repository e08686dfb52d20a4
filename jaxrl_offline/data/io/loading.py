"""Tell what kind of dataset a source is, and hand it to its reader."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import SkipValidation

from jaxrl_offline.data.buffer import ReplayBuffer
from jaxrl_offline.data.episodes import unexplained_repeats
from jaxrl_offline.data.io import array_files, minari_datasets
from jaxrl_offline.data.io.flat_layout import buffer_from_flat, keys_by_role
from jaxrl_offline.data.io.formats import (
    HDF5_SUFFIXES,
    NO_PERMISSION,
    TABLE_FORMATS,
    Frame,
    is_frame,
    is_records,
    is_several,
    is_table,
    table_format,
)
from jaxrl_offline.data.io.joining import joined_files
from jaxrl_offline.data.options import ActionKind, DataOptions, DateOrder, DecimalMark, EpisodeEnd, IdScope, RewardKind
from jaxrl_offline.data.outcomes import MAX_CHANCE
from jaxrl_offline.errors import InputError
from jaxrl_offline.settings import Count, validating

Data: TypeAlias = SkipValidation[str | os.PathLike[str] | Frame | Mapping[str, Any] | Sequence[Any]]
"""A log's source is a path, a Minari id, a frame, a dictionary of flat arrays, or a list of such."""

# `DataOptions` checks these, and also takes other collections of names, such as a pandas index.
ColumnNames: TypeAlias = SkipValidation[str | Sequence[str] | None]


@validating
def load_dataset(
    source: SkipValidation[ReplayBuffer | Data],
    *,
    actions: ActionKind | None = None,
    episode_end: EpisodeEnd | None = None,
    time_limit: Count | None = None,
    columns: Mapping[str, ColumnNames] | None = None,
    categorical: ColumnNames = (),
    one_step: bool = False,
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    minimize: bool = False,
    rewards: RewardKind | None = None,
    costs: RewardKind | None = None,
    ids: IdScope | None = None,
    all_rows: bool = False,
) -> ReplayBuffer:
    """Read a log from files, a frame or a dictionary of arrays.

    Where the log leaves its meaning open, it is refused with the option that settles the question. Nothing is ever
    unpickled, and no simulator is run.

    Args:
        source: A CSV, TSV, Parquet or JSON Lines table; a pandas, Polars or Arrow frame; a list with a dictionary for
            each row; an HDF5 or NPZ file; a Minari id or folder; a buffer saved by the BCQ authors' code; or a
            dictionary of arrays under D4RL's keys. A list of sources is joined into one log.
        actions: The kind of action. By default the values decide.
        episode_end: How to read an episode's end that has no termination flag.
        time_limit: The number of steps after which episodes are cut, if the log does not mark its time-outs.
        columns: A table's column names or `*` patterns by role, such as `{"obs": ["age", "lab_*"], "reward": "paid"}`.
            A role that is left out takes the column of its own name, and one that is `None` takes no column.
        categorical: The columns that hold categories, even if their cells look like numbers or dates.
        one_step: Treat each row of a table as a whole episode.
        decimal: The decimal mark, for numbers such as 1,234.
        date_order: The order of day, month and year, for dates such as 01/02/2024.
        minimize: Treat a lower return as better.
        rewards: `"steps"` if each row holds its own reward, or `"final"` if the column holds the episode's outcome.
        costs: The same choice for the costs.
        ids: `"shared"` if an id means the same in all the tables of a list, or `"separate"` if each has its own.
        all_rows: Keep even the rows that seem to hold no decision, or to repeat those of another source.

    Returns:
        The log, in its own units, with a scaling fitted to it. `inspect` shows how it was understood.

    Raises:
        InputError: If the log is damaged, ambiguous or too large for the memory.
    """
    options = DataOptions.parse(
        {
            "actions": actions,
            "episode_end": episode_end,
            "time_limit": time_limit,
            "columns": columns or {},
            "categorical": categorical,
            "one_step": one_step,
            "decimal": decimal,
            "date_order": date_order,
            "minimize": minimize,
            "rewards": rewards,
            "costs": costs,
            "ids": ids,
            "all_rows": all_rows,
        }
    )
    return as_buffer(source, options)


def as_buffer(data: ReplayBuffer | Data, options: DataOptions | None = None) -> ReplayBuffer:
    """Return the data as a buffer, reading it first unless it is one already."""
    options = options or DataOptions()
    if isinstance(data, ReplayBuffer):
        return _with_options(data, options)
    return _read_all(_flattened(data), options, options)


def as_remembered(data: ReplayBuffer | Data, options: DataOptions, changes: Mapping[str, Any]) -> ReplayBuffer:
    """Read data with the `options` of a run's own log, as far as they apply to each kind."""
    if isinstance(data, ReplayBuffer):
        return data
    for_arrays = replace(options, columns={}, one_step=False)
    return _read_all(_flattened(data), options.updated(changes), for_arrays.updated(changes))


def is_table_source(data: Data) -> bool:
    """Return whether `data` is a table, or a list of nothing but tables."""
    return all(
        is_frame(part) or is_records(part) or (isinstance(part, str | os.PathLike) and table_format(Path(part)))
        for part in _flattened(data)
    )


def _flattened(data: Any) -> list[Data]:
    return [part for each in data for part in _flattened(each)] if is_several(data) else [data]


def _with_options(buffer: ReplayBuffer, options: DataOptions) -> ReplayBuffer:
    """Apply to a log that has been read the options that change what its numbers mean."""
    for option in ("rewards", "costs"):
        if getattr(options, option) == "final" != getattr(buffer.options, option):
            raise InputError(f'{buffer.name} has been read already. Pass {option}="final" where it is first loaded.')
    if not options.minimize:
        return buffer
    return buffer.replace(scaling=buffer.scaling.replace(minimize=True), options=replace(buffer.options, minimize=True))


def _read_all(parts: list[Data], for_tables: DataOptions, for_arrays: DataOptions) -> ReplayBuffer:
    """Read and join the parts. Tables are read together, because they may share episodes."""
    files = [Path(part).expanduser().resolve() for part in parts if isinstance(part, str | os.PathLike)]
    if (twice := [file for file, count in Counter(files).items() if count > 1]) and not for_arrays.all_rows:
        raise InputError(f"{twice[0]} is given more than once, so its episodes would count twice. Give it once.")
    named = bool(for_arrays.columns or for_arrays.one_step)
    tables = [at for at, part in enumerate(parts) if is_table_source(part) or (named and is_table(part))]
    logs = {at: _read_arrays(part, for_arrays) for at, part in enumerate(parts) if at not in tables}
    if tables:
        from jaxrl_offline.data.io.tables.several import buffers_from_tables

        logs |= dict(zip(tables, buffers_from_tables([parts[at] for at in tables], for_tables), strict=False))
    buffer = joined_files([logs[at] for at in sorted(logs)], may_overlap=for_arrays.all_rows)
    if len(parts) > 1 and not any(isinstance(part, ReplayBuffer) for part in parts):
        # Files that are divided by outcome each look like a constant reward.
        for chance, question in unexplained_repeats(buffer):
            if chance < MAX_CHANCE:
                raise InputError(f"{buffer.name}: {question}")
    return buffer


def _read_arrays(data: ReplayBuffer | Data, options: DataOptions) -> ReplayBuffer:
    if isinstance(data, ReplayBuffer):
        return _with_options(data, options)
    if not isinstance(data, Mapping | str | os.PathLike):
        raise InputError(f"Expected a dataset's name, a frame or a dictionary of arrays, not {type(data).__name__}.")
    if isinstance(data, Mapping):
        return buffer_from_flat({role: data[key] for role, key in keys_by_role(data).items()}, options)
    path = Path(data).expanduser()
    try:
        buffer = _read(path, options).replace(path=str(path), options=options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except PermissionError:  # Of a folder, while looking for the dataset in it.
        raise InputError(f"{path}: {NO_PERMISSION}") from None
    if options.columns or options.one_step:
        raise InputError(f"{path}: --column and --one-step are for tables, and this holds arrays. Leave them out.")
    return buffer


def _read(path: Path, options: DataOptions) -> ReplayBuffer:
    """Read a file, folder or Minari id that is no table."""
    if folder := minari_datasets.data_folder(path):
        return minari_datasets.read_minari(folder, options)
    if prefix := array_files.bcq_prefix(path):
        return buffer_from_flat(array_files.read_bcq_buffer(prefix), options)
    if not path.exists() and minari_datasets.is_id(path.as_posix()):
        stored = minari_datasets.folder_of(path.as_posix())
        if folder := minari_datasets.data_folder(stored):
            return minari_datasets.read_minari(folder, options)
        raise InputError(
            f"no such file, and no such Minari dataset in {stored}. Run minari download, or set MINARI_DATASETS_PATH."
        )
    if not path.is_file():
        raise InputError("this is a folder, not a dataset file." if path.is_dir() else "no such file.")
    readers = dict.fromkeys(HDF5_SUFFIXES, array_files.read_hdf5) | {".npz": array_files.read_npz}
    if (reader := readers.get(path.suffix.lower())) is None:
        advice = " Save a spreadsheet as CSV UTF-8." if path.suffix.lower() in (".xlsx", ".xls", ".ods") else ""
        raise InputError(
            f"not a supported kind of file. Its name must end in {', '.join([*TABLE_FORMATS, *readers])}.{advice}"
        )
    return buffer_from_flat(reader(path), options)
