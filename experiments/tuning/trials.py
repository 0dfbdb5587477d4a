"""Running `minimal` with other settings for each input, in one compiled program."""

import functools

import jax
import numpy as np

import cw_jax as cw
from cw_jax._jaxpr.context import compiler_options
from cw_jax.attacks.flat import Flat
from cw_jax.core import engine
from cw_jax.core.lanes import Lanes
from cw_jax.core.method import Method, Task
from cw_jax.execution.call import Call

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

    def __init__(self, subject, norm, targeted):
        self.subject, self.norm, self.targeted = subject, norm, targeted
        options = {"channel_axis": None, "targets" if targeted else "labels": subject.labels[:1]}
        self.call = Call.of(cw.attacks.minimal(norm), subject.flax, subject.x[:1], options.pop("labels", None), options)

    def distances(self, settings, passes, rows, offsets, seed):
        """Row i has `settings[i]`, and its target is `offsets[i]` classes after its label."""
        call, attack, threat = self.call, cw.attacks.minimal(self.norm, passes=passes), self.call.setting.threat
        task = Task(threat.example, threat.goal, call.norm, call.setting.model, threat.integer)
        methods = [attack.descent(task, one) for one in settings]
        methods = [Flat(method.replace(room=ROOM, size=min(method.size, ROOM))) for method in methods]
        inputs = call.inputs.replace(
            x=self.subject.x[rows],
            label=np.int32((self.subject.labels[rows] + self.targeted * offsets) % 10),
            confidence=np.zeros(len(rows), np.float32),
        )
        job = engine.Job(call.setting.replace(key=jax.random.key(seed)), call.norm, OwnMethod(), Lanes(1))
        return np.asarray(_solve(job, jax.tree.map(lambda *leaves: np.array(leaves), *methods), inputs))


@functools.partial(jax.jit, compiler_options=compiler_options(jax.default_backend()))
def _solve(job, methods, inputs):
    count = len(inputs.x)
    rows = engine.clean_pass(job.setting, inputs, count, count)
    states = jax.vmap(lambda method, row: method.init(job.problem(row)))(methods, rows)
    return engine.advance(job, rows._replace(state=(methods, states)), 2**30, count).best.distance
