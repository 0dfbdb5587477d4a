"""Running `minimal` or `within` with other settings for each input, in one compiled program."""

import functools

import jax
import numpy as np

import cw_jax as cw
from cw_jax._jaxpr.context import compiler_options
from cw_jax.attacks.flat import Flat
from cw_jax.attacks.minimal.settings import BY_NORM, Settings
from cw_jax.core import engine
from cw_jax.core.lanes import Lanes
from cw_jax.core.method import Method, Task
from cw_jax.execution.call import Call

BUDGET_SAMPLE = 16  # The budget for `within` fools about a third of this many inputs.
ROOM = 16  # For candidates, so that all settings share a program.


class OwnMethod(Method):
    """Each input's state begins with the method that it runs."""

    def step(self, problem, state):
        method, state = state
        state, probe, due = method.step(problem, state)
        return (method, state), probe, due

    def next_round(self, problem, state, best):
        method, state = state
        state, over = method.next_round(problem, state, best)
        return (method, state), over


class Runner:
    """For one model, norm and kind of goal."""

    def __init__(self, subject, norm, targeted, within):
        self.subject, self.norm, self.targeted, self.budget = subject, norm, targeted, None
        options = {"channel_axis": None, "targets" if targeted else "labels": subject.labels[:1]}
        self.call = Call.of(cw.attacks.minimal(norm), subject.flax, subject.x[:1], options.pop("labels", None), options)
        if within:
            sample = [Settings(**BY_NORM[norm])] * BUDGET_SAMPLE
            self.budget = np.quantile(self.distances(sample, 100, np.arange(BUDGET_SAMPLE), 1, 0), 0.3, method="lower")

    def distances(self, settings, passes, rows, offsets, seed):
        """Row i has `settings[i]`, and its target is `offsets[i]` classes after its label.

        For `within`, these are the distances that the margins gained inside the budget point to.
        """
        call, threat = self.call, self.call.setting.threat
        task = Task(threat.example, call.norm, call.setting.model, jax.ShapeDtypeStruct((), np.int32), threat)
        if self.budget is None:
            methods = [cw.attacks.minimal(self.norm, passes=passes).descent(task, one) for one in settings]
            methods = [method.replace(room=ROOM, size=min(method.size, ROOM)) for method in methods]
        else:
            methods = [cw.attacks.within(self.norm, self.budget, passes=passes).descent(task, one) for one in settings]
        inputs = call.inputs.replace(
            x=self.subject.x[rows],
            label=np.int32((self.subject.labels[rows] + self.targeted * offsets) % 10),
            confidence=np.zeros(len(rows), np.float32),
        )
        job = engine.Job(call.setting.replace(key=jax.random.key(seed)), call.norm, OwnMethod(), Lanes(1), False)
        end = _solve(job, jax.tree.map(lambda *leaves: np.array(leaves), *map(Flat, methods)), inputs)
        return np.asarray(end.best.distance if self.budget is None else end.state[1].candidates.estimate.min(1))


@functools.partial(jax.jit, compiler_options=compiler_options(jax.default_backend()))
def _solve(job, methods, inputs):
    count = len(inputs.x)
    rows = engine.clean_pass(job.setting, inputs, count, count)
    states = jax.vmap(lambda method, row: method.init(job.problem(row)))(methods, rows)
    return engine.advance(job, rows._replace(state=(methods, states)), 2**30, count)
