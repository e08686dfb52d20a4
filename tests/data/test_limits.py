import psutil
import pytest

import jaxrl_offline as jo
from jaxrl_offline.data import limits
from tests.logs import TINY, random_log

MACHINE = psutil.virtual_memory().total


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def make(own, files):
        (tmp_path / "own").write_text(own)
        for name, limit in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{limit}\n")

    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.delenv(limits.MEMORY_VARIABLE, raising=False)
    return make


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        pytest.param("0::/\n", {"memory.max": 5000}, 5000, id="docker"),
        pytest.param("0::/job/step\n", {"job/memory.max": 5000, "job/step/memory.max": "max"}, 5000, id="slurm"),
        pytest.param("0::/job\n", {"job/memory.max": "max", "other/memory.max": 5}, MACHINE, id="no limit"),
        pytest.param("4:memory:/docker/1\n0::/\n", {"memory/memory.limit_in_bytes": 5000}, 5000, id="docker, v1"),
        pytest.param("4:memory:/job\n", {"memory/job/memory.limit_in_bytes": 2**63 - 4096}, MACHINE, id="none, v1"),
    ],
)
def test_the_tightest_enclosing_limit_counts(own, files, expected, cgroups):
    cgroups(own, files)
    assert limits.usable_memory() == expected


def test_a_small_container_gives_a_refusal_that_the_override_lifts(cgroups, monkeypatch):
    log = random_log()
    policy = jo.train(TINY["fqi"], log, steps=1).policy()
    cgroups("0::/\n", {"memory.max": 4000})
    with pytest.raises(jo.InputError, match=limits.MEMORY_VARIABLE):
        jo.train(TINY["fqi"], log, seeds=3, steps=1)
    with pytest.raises(jo.InputError, match="an eighth"):
        jo.evaluate(policy, log)
    monkeypatch.setenv(limits.MEMORY_VARIABLE, "1.5")
    assert (limits.usable_memory(), jo.train(TINY["fqi"], log, steps=1).step) == (1_500_000_000, 1)


@pytest.mark.parametrize("text", ["64G", "0", "-1", "nan", "inf"])
def test_a_bad_override_is_named(text, monkeypatch):
    monkeypatch.setenv(limits.MEMORY_VARIABLE, text)
    with pytest.raises(jo.InputError, match="number of gigabytes"):
        limits.usable_memory()
