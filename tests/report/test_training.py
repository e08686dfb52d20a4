"""What `train` prints at its end."""

import pytest

import jaxrl_offline as jo
from jaxrl_offline.report.training import training_text
from tests.logs import random_log


class Talkative(jo.BC):
    def summary(self):
        return f"It has {self.hidden[0]} units."


@pytest.mark.parametrize(("cls", "ending"), [(jo.BC, "what a policy is worth."), (Talkative, "It has 4 units.")])
def test_a_learner_with_a_summary_has_the_last_word(cls, ending):
    run = jo.train(cls(hidden=(4,), batch_size=4), random_log(), steps=1, progress=False)
    assert training_text(run).endswith(ending)
