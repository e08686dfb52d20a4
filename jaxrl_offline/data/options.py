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


ActionKind = Literal["discrete", "continuous"]
EpisodeEnd = Literal["terminal", "timeout"]
DecimalMark = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy", "ymd"]
RewardKind = Literal["steps", "final"]
IdScope = Literal["shared", "separate"]


def _split_at_commas(names: Any) -> Any:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    return () if names is None else names


Names = Annotated[tuple[str, ...], BeforeValidator(_split_at_commas)]
"""Column names or patterns, which may be given as one text with commas between them."""


@dataclass(frozen=True)
class DataOptions:
    """The options that say how to read a log, where its file does not show that.

    Each is a keyword of `load_dataset`, a key in a config and a flag. A run stores them, so that later commands read
    the log in the same way.
    """

    actions: ActionKind | None = None
    """The actions are `discrete` or `continuous`. By default their values decide, and an unclear log is refused."""
    episode_end: EpisodeEnd | None = None
    """An episode's end with no termination flag is a true end (`terminal`), or only cuts the record (`timeout`)."""
    time_limit: Count | None = None
    """Episodes are cut after this many steps. Use it for a log that does not mark its time-outs."""
    columns: dict[str, Names] = field(default_factory=dict, hash=False)
    """This maps each role to a table's column names or `*` patterns. An empty entry says that no column has it."""
    categorical: Names = ()
    """These columns hold categories, even if their cells look like numbers or dates."""
    one_step: bool = False
    """Each row of the table is a whole episode, as in a contextual bandit."""
    decimal: DecimalMark | None = None
    """The decimal mark is a `point` or a `comma`. This settles a number such as 1,234 where no other cell does."""
    date_order: DateOrder | None = None
    """Day, month and year come in this order. This settles a date such as 01/02/2024."""
    minimize: bool = False
    """A lower return is better. All outputs keep the log's own sign."""
    rewards: RewardKind | None = None
    """Each row holds its own reward (`steps`), or the episode's outcome, which counts once at its end (`final`)."""
    costs: RewardKind | None = None
    """Each row holds its own cost (`steps`), or the episode's whole cost, which counts once at its end (`final`)."""
    ids: IdScope | None = None
    """An episode's or group's id means the same in all tables (`shared`), or each table has its own (`separate`)."""
    all_rows: bool = False
    """Every row is kept, even one that seems to hold no decision or to repeat a row of another file."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build the options from a user's values, refusing an unknown name or role and a value out of range."""
        options = parse_settings(cls, values)
        for role in options.columns:
            if role not in ROLES:
                raise InputError(f'Unknown role "{role}". {suggest(role, ROLES)}')
        return options

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Return these options with some replaced. Columns are replaced role by role."""
        new = self.parse(settings_of(self) | dict(values))
        return replace(new, columns=self.columns | new.columns)
