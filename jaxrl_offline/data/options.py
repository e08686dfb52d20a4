"""What a user says about a log where its file does not."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from jaxrl_offline.errors import InputError, suggest
from jaxrl_offline.settings import Count, parse_settings, settings_of

ROLES = (
    "episode",
    "step",
    "obs",
    "next_obs",
    "action",
    "reward",
    "cost",
    "terminated",
    "truncated",
    "propensity",
    "regime",
    "first_reward",
    "allowed",
    "group",
    "target",
)


def _split_at_commas(names: Any) -> Any:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    return () if names is None else names


Names = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]


@dataclass(frozen=True)
class DataOptions:
    actions: Literal["discrete", "continuous"] | None = None
    episode_end: Literal["terminal", "timeout"] | None = None
    """How to read the ends of episodes that are not flagged as terminated."""
    time_limit: Count | None = None
    """Cut episodes after this many steps, for logs that do not mark their time-outs."""
    columns: dict[str, Names] = field(default_factory=dict, hash=False)
    """A table's column names or patterns, by role. An empty entry says that no column has the role."""
    categorical: Names = ()
    one_step: bool = False
    decimal: Literal["point", "comma"] | None = None
    """Settles numbers such as 1,234, where nothing else in the file does."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    minimize: bool = False
    """Whether a lower return is better."""
    rewards: Literal["steps", "final"] | None = None
    """Whether the column holds each row's own reward, or the episode's outcome, which counts once."""
    costs: Literal["steps", "final"] | None = None
    ids: Literal["shared", "separate"] | None = None
    """Whether an episode's or a group's id means the same in every table of a list."""
    all_rows: bool = False
    """Keep even the rows that seem to hold no decision, or to repeat those of another log."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        options = parse_settings(cls, values)
        for role in options.columns:
            if role not in ROLES:
                raise InputError(f'Unknown role "{role}". {suggest(role, ROLES)}')
        return options

    def updated(self, values: Mapping[str, Any]) -> Self:
        """These options with some replaced. Columns are replaced role by role."""
        new = self.parse(settings_of(self) | dict(values))
        return replace(new, columns=self.columns | new.columns)
