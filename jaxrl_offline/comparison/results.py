"""A comparison's results are plain values, which also lay themselves out as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from jaxrl_offline.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

TableName: TypeAlias = Literal["returns", "trials", "aggregates", "improvements", "profiles", "curves"]
TABLES: tuple[TableName, ...] = get_args(TableName)


@dataclass(frozen=True)
class Statistic:
    """A statistic is a value with its 95% interval. If either is None, `reason` says why."""

    value: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Curve:
    """A curve has a value at each `x`, and a pointwise 95% band unless it has too few seeds."""

    x: list[float]
    value: list[float]
    low: list[float] | None
    high: list[float] | None


@dataclass(frozen=True)
class ComparedTask:
    """A task is an environment, a horizon and a training log. Raw returns compare only within one."""

    name: str
    env: str
    horizon: int
    log: str | None
    """The log's fingerprint. None if all its runs gathered their own experience."""
    minimize: bool
    logged_return: float | None
    references: tuple[float, float] | None = None
    """The returns that score 0 and 100, if scores are normalised."""

    def score(self, mean_return: float) -> float:
        """Return the normalised score of a return, or the return itself if the task has no references."""
        if self.references is None:
            return mean_return
        zero, hundred = self.references
        return 100 * (mean_return - zero) / (hundred - zero)


@dataclass(frozen=True)
class ComparedTrial:
    """This is one seed of one method on one task, with the run that it comes from."""

    run: str | None
    trial: int
    seed: int | None
    status: str
    mean_return: float | None
    """None if the trial turned non-finite."""
    step: int | None = None
    """The step of training that its policy is from."""


@dataclass(frozen=True)
class TaskResult:
    """This is what one method earned on one task, in the task's own units."""

    method: str
    task: str
    mean: Statistic
    """The mean return over seeds, with its Student-t interval."""
    iqm: Statistic
    trials: list[ComparedTrial]
    curve: Curve | None = field(repr=False)
    """The mean return by step, over the rollouts during training. It ends where a seed failed."""

    def count(self, status: str) -> int:
        """Return how many of the trials have this status."""
        return sum(trial.status == status for trial in self.trials)


@dataclass(frozen=True)
class ComparedMethod:
    """A method is a learner with one setting and budget on each task. These are its scores over all tasks."""

    name: str
    settings: dict[str, Any]
    """Those that it has on every task."""
    iqm: Statistic
    profile: Curve | None = field(repr=False)


@dataclass(frozen=True)
class MethodPair:
    """This is the probability that a trial of `method` does better than one of `other`, on a task that both have."""

    method: str
    other: str
    tasks: int
    probability: Statistic


@dataclass(frozen=True, repr=False)
class Comparison:
    """A comparison holds methods' returns on each task, and their scores over all tasks, with 95% intervals."""

    episodes: int
    """How many episodes each trial played. 0 if the returns are those of the last rollout during training."""
    unit: str | None
    """What the methods' `iqm` and `profile` measure, such as "D4RL score". None if the tasks could not be pooled."""
    tasks: list[ComparedTask]
    methods: list[ComparedMethod]
    """Best first."""
    results: list[TaskResult]
    improvements: list[MethodPair]
    notes: list[str]
    """How scores were normalised, what is missing and why, and which trials failed, diverged or came twice."""

    def __repr__(self) -> str:
        return f"Comparison({len(self.methods)} methods, {len(self.tasks)} tasks)"

    def to_arrow(self, table: TableName = "returns") -> "pa.Table":
        """Return one of the results as an Arrow table.

        Args:
            table: `returns` has a row for each method and task, and `trials` one for each seed of those. `aggregates`
                has each method's interquartile mean, and `improvements` each pair's probability. `profiles` and
                `curves` have the points of those figures.
        """
        import pyarrow as pa

        if table not in TABLES:
            raise InputError(f'A comparison has no table "{table}". {suggest(str(table), TABLES)}')
        kinds = {str: pa.string(), int: pa.int64(), float: pa.float64()}
        schema = pa.schema({name: kinds[kind] for name, kind in _COLUMNS[table].items()})
        return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in self._rows(table)], schema)

    def to_pandas(self, table: TableName = "returns") -> "pd.DataFrame":
        """Return one of the tables of `to_arrow` as a pandas data frame."""
        if not find_spec("pandas"):
            raise InputError("to_pandas needs pandas: pip install pandas. to_arrow gives the same table without it.")
        return self.to_arrow(table).to_pandas()

    def _rows(self, table: TableName) -> Iterator[tuple[Any, ...]]:
        tasks = {task.name: task for task in self.tasks}

        def score(result: TaskResult, value: float | None) -> float | None:
            task = tasks[result.task]
            return None if value is None or task.references is None else task.score(value)

        match table:
            case "returns":
                for each in self.results:
                    counts = len(each.trials), each.count("failed"), each.count("diverged")
                    beside = score(each, each.mean.value), tasks[each.task].logged_return
                    yield each.method, each.task, *counts, *beside, *vars(each.mean).values()
            case "trials":
                for each in self.results:
                    for trial in each.trials:
                        yield each.method, each.task, *vars(trial).values(), score(each, trial.mean_return)
            case "aggregates":
                yield from ((method.name, self.unit, *vars(method.iqm).values()) for method in self.methods)
            case "improvements":
                for pair in self.improvements:
                    yield pair.method, pair.other, pair.tasks, *vars(pair.probability).values()
            case "profiles":
                yield from ((each.name, self.unit, *point) for each in self.methods for point in _points(each.profile))
            case "curves":
                yield from ((each.method, each.task, *point) for each in self.results for point in _points(each.curve))


def lower_is_better(tasks: Sequence[ComparedTask]) -> bool:
    """Return whether a lower score over these tasks is better. A normalised score is always better when higher."""
    return all(task.minimize and task.references is None for task in tasks)


def _points(curve: Curve | None) -> Iterator[tuple[float | None, ...]]:
    if curve:
        no_band = [None] * len(curve.x)
        yield from zip(curve.x, curve.value, curve.low or no_band, curve.high or no_band, strict=True)


_BAND = {"low": float, "high": float}
_COLUMNS: dict[TableName, dict[str, type]] = {
    "returns": {"method": str, "task": str, "seeds": int, "failed": int, "diverged": int}
    | {"score": float, "logged_return": float, "mean_return": float, **_BAND, "reason": str},
    "trials": {"method": str, "task": str, "run": str, "trial": int, "seed": int, "status": str}
    | {"mean_return": float, "step": int, "score": float},
    "aggregates": {"method": str, "unit": str, "iqm": float, **_BAND, "reason": str},
    "improvements": {"method": str, "other": str, "tasks": int, "probability": float, **_BAND, "reason": str},
    "profiles": {"method": str, "unit": str, "threshold": float, "share": float, **_BAND},
    "curves": {"method": str, "task": str, "step": int, "mean_return": float, **_BAND},
}
