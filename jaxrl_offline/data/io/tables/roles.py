"""Decide which of a table's columns has which role, such as observation, action or reward."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

from jaxrl_offline.data.io.tables.table import Source
from jaxrl_offline.data.names import are_numbered, folded, listed, matches, natural_key, quoted
from jaxrl_offline.data.options import ROLES, DataOptions
from jaxrl_offline.errors import InputError

SEVERAL_COLUMNS = ("obs", "next_obs", "action", "allowed", "target")
ACTION_KIND_COLUMN = "discrete_action"
_REQUIRED = ("obs", "action", "reward")
_SEQUENTIAL = ("step", "next_obs", "terminated", "truncated")
_NEVER_FEATURES = ("episode", "next_obs", "action", "reward", "cost", "terminated", "truncated", "propensity")


@dataclass(frozen=True)
class Roles:
    """The roles of a table say what each of its columns is used for."""

    columns: dict[str, list[str]]
    """This holds the column names of each role that has any."""
    unused: list[str]
    categorical: set[str]
    ordered: bool
    """This is true if the names or the user gave the order of the observation and action columns."""
    notes: tuple[str, ...] = ()

    def one(self, role: str) -> str | None:
        """Return the column of a role that takes only one, or None."""
        return self.columns[role][0] if self.columns.get(role) else None

    @property
    def used(self) -> list[str]:
        """Return the names of all the columns that have a role."""
        return list(dict.fromkeys(name for names in self.columns.values() for name in names))

    @classmethod
    def assign(cls, source: Source, options: DataOptions) -> Self:
        """Give the columns the roles that the options name, or else the roles after which they are named."""
        columns, notes = _columns_by_role(source, options), []
        if options.one_step:
            _check_no_next_step(source, options, columns)
            if options.columns.get("step"):
                notes.append(f"Each row is a decision on its own, so {listed(columns['step'])} orders nothing.")
            # Rows of one episode are not independent, which is what a group says.
            episode = columns.pop("episode")
            columns = {
                role: names for role, names in columns.items() if role not in _SEQUENTIAL or role in options.columns
            }
            columns["group"] = columns["group"] or ([] if "group" in options.columns else episode)
        _check_roles(source, options, columns)
        if columns.get("next_obs"):
            columns["next_obs"] = _paired_next_columns(source, options, columns["obs"], columns["next_obs"])
        if kind := find_columns(source, [ACTION_KIND_COLUMN]):
            columns["action kind"] = [name for name in kind if not any(name in names for names in columns.values())]
        columns = {role: names for role, names in columns.items() if names}
        used = {name for names in columns.values() for name in names}
        return cls(
            columns,
            unused=[name for name in source.header if name not in used and name],
            categorical=set(find_columns(source, options.categorical, "--categorical")),
            ordered=all(are_numbered(columns[role]) or _is_listed(options, role) for role in ("obs", "action")),
            notes=tuple(notes),
        )


def expected_names(options: DataOptions) -> list[str]:
    """Return the names and patterns that the header of a log is expected to hold."""
    return [pattern for role in ROLES for pattern in options.columns.get(role, _default_patterns(role))]


def find_columns(source: Source, patterns: Sequence[str], flag: str | None = None) -> list[str]:
    """Return the columns that match, pattern by pattern. If the user gave the patterns with `flag`, each must match."""
    found: list[str] = []
    for pattern in patterns:
        names = [name for name in source.header if matches(pattern, name)]
        names = names or [name for name, parent in source.parents.items() if matches(pattern, parent)]
        if flag and not names:
            raise InputError(
                f"{source.name} has no column {quoted(pattern)}, which {flag} names. {header_text(source)}"
            )
        check_distinct(source, names)
        found += sorted(names, key=natural_key)
    return list(dict.fromkeys(found))


def check_distinct(source: Source, names: Sequence[str]) -> None:
    """Refuse two columns whose names differ only in letter case or spacing."""
    seen: dict[str, int] = {}
    for index, name in enumerate(names):
        if (first := seen.setdefault(folded(name), index)) != index:
            raise InputError(f"{source.name} has two columns {quoted(names[first])} and {quoted(name)}. Rename one.")


def header_text(source: Source) -> str:
    """Return the sentence that lists a table's columns in a refusal."""
    return f"It has: {listed([name for name in source.header if name], 30)}."


def _default_patterns(role: str) -> tuple[str, ...]:
    if role == "target":  # A column of this name is far more likely to be an outcome.
        return ()
    return (role, f"{role}_*") if role in SEVERAL_COLUMNS else (role,)


def _is_listed(options: DataOptions, role: str) -> bool:
    return role in options.columns and not any("*" in pattern for pattern in options.columns[role])


def _columns_by_role(source: Source, options: DataOptions) -> dict[str, list[str]]:
    """Return each role's columns. A name given in full beats a default, which beats a pattern for observations."""
    columns = {role: find_columns(source, patterns, f"--column {role}=") for role, patterns in options.columns.items()}
    in_full = {
        role: set(find_columns(source, [pattern for pattern in patterns if "*" not in pattern]))
        for role, patterns in options.columns.items()
    }
    named = {name for role, names in columns.items() for name in (in_full[role] if role == "obs" else names)}
    for role in ROLES:
        if role not in columns:
            found = find_columns(source, _default_patterns(role))
            keeps = role in ("episode", "step", "reward", "group")
            columns[role] = [name for name in found if keeps or name not in named]
    others = {name for role, names in columns.items() if role != "obs" for name in names}
    others |= set(find_columns(source, [ACTION_KIND_COLUMN]))
    columns["obs"] = [name for name in columns["obs"] if name in in_full.get("obs", ()) or name not in others]
    if "group" not in options.columns and set(columns["group"]) & set(columns["obs"]):
        columns["group"] = []
    return {role: columns[role] for role in ROLES}


def _check_no_next_step(source: Source, options: DataOptions, columns: dict[str, list[str]]) -> None:
    """Refuse next observations that --one-step would drop. A log with its own episodes may have them unasked."""
    has_episodes = any(columns[role] for role in ("episode", "terminated", "truncated"))
    if columns["next_obs"] and ("next_obs" in options.columns or not has_episodes):
        raise InputError(
            f"{source.name}: --one-step says that nothing follows a row, yet {listed(columns['next_obs'])} holds the "
            "next observation. For loose transitions, pass --column episode= --episode-end timeout in place of "
            "--one-step. If only each row's own reward matters, pass --column next_obs=."
        )


def _check_roles(source: Source, options: DataOptions, columns: dict[str, list[str]]) -> None:
    if missing := [role for role in _REQUIRED if not columns[role]]:
        flags = " ".join(f"--column {role}={'NAMES' if role == 'obs' else 'NAME'}" for role in missing)
        lower = " If a lower reward is better, as with a cost, add --minimize." * ("reward" in missing)
        raise InputError(
            f"{source.name} has no column for {listed(missing)}. Pass {flags}.{lower} {header_text(source)}"
        )
    for role, names in columns.items():
        if len(names) > 1 and role not in SEVERAL_COLUMNS:
            raise InputError(f'{source.name}: the role "{role}" takes one column, not {listed(names)}.')
        if role in _NEVER_FEATURES and (shared := [name for name in names if name in columns["obs"]]):
            raise InputError(
                f'{source.name}: column {quoted(shared[0])} has the role "{role}", so it cannot also be an '
                "observation, which holds only what was known before the decision."
            )
    if "action" not in options.columns and len(columns["action"]) > 1 and folded(columns["action"][0]) == "action":
        raise InputError(
            f"{source.name}: {listed(columns['action'])} could all be parts of the action. Say which with "
            "--column action=NAMES."
        )


def _paired_next_columns(
    source: Source, options: DataOptions, observations: list[str], following: list[str]
) -> list[str]:
    """Return, for each observation column, the one that holds its next value."""
    by_stem = {re.sub(r"^next[_.-]|[_.-]next$", "", folded(name)): name for name in following}
    if all(folded(name) in by_stem for name in observations):
        return [by_stem[folded(name)] for name in observations]
    ours, theirs = _endings(observations), _endings(following)
    if set(ours) == set(theirs):
        return [following[theirs.index(ending)] for ending in ours]
    if len(observations) == len(following) and _is_listed(options, "obs") and _is_listed(options, "next_obs"):
        return following
    raise InputError(
        f"{source.name}: the next observation's columns ({listed(following)}) do not pair up with the observation's "
        f"({listed(observations)}). List both in the same order with --column, or pass --column next_obs= to take "
        "each from the following row."
    )


def _endings(names: list[str]) -> list[str]:
    start = len(commonprefix([folded(name) for name in names]))  # noqa: RUF071
    return [folded(name)[start:] for name in names]
