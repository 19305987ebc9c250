"""Random resumes, branches, copies, moves, changed keys and retention, against a model of what the keys mean."""

import copy
import dataclasses
import itertools
import random
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from helpers import column, files_in, metrics, saved_steps
from maxdata.run.checkpoints.damage import verify_records
from maxdata.run.checkpoints.restoring import restore

pytestmark = pytest.mark.slow

WARMUP = 2


@dataclasses.dataclass
class Plan:
    """What a checkpoint is to remember. The rates are worked out here, step by step, from the documented rules."""

    keys: dict
    rates: list  # Of all steps, past and planned.
    length: int
    done: int = 0
    is_cooling: bool = False

    def curve(self, step):
        peak = self.keys["learning_rate"]
        if self.keys["lr_schedule_type"] == "constant":
            return peak
        return float(np.interp(step, [WARMUP, self.length - 1], [peak, peak / 10]))

    def change(self, keys):
        before, self.keys = self.keys, self.keys | keys
        factor = min(self.keys["learning_rate"] / before["learning_rate"], 1)
        past, last = self.rates[: self.done], self.rates[self.done - 1] * factor
        is_reshaped = self.keys["lr_schedule_type"] != before["lr_schedule_type"] or self.keys["steps"] > self.length
        if "cooldown_steps" in keys:
            final = min(self.keys["learning_rate"] / 10, last)
            self.rates, self.is_cooling = [*past, *np.linspace(last, final, keys["cooldown_steps"])], True
        elif is_reshaped or self.keys["learning_rate"] > before["learning_rate"] or self.is_cooling:
            self.length, self.is_cooling = self.keys["steps"] if is_reshaped else self.length, False
            steps = range(self.done, self.length)
            shares = (min((step - self.done + 1) / min(WARMUP, len(steps)), 1) for step in steps)
            self.rates = past + [
                last + (self.curve(step) - last) * share for step, share in zip(steps, shares, strict=True)
            ]
        else:
            self.rates = past + [rate * factor for rate in self.rates[self.done :]]


@dataclasses.dataclass
class Run:
    checkpoints: dict  # The plan at each.
    first_step: int = 0


class Machine:
    def __init__(self, here, seed):
        self.here, self.random, self.runs = here, random.Random(seed), {}
        self.names = (f"run[{number}]" for number in itertools.count())
        keys = {"learning_rate": 0.01, "lr_schedule_type": "linear", "steps": 5, "max_num_checkpoints_to_keep": 3}
        plan, name = Plan(keys, [], 5), next(self.names)
        plan.rates = [0, 0.005, *map(plan.curve, range(2, 5))]
        here.start(
            f"run_name={name}", f"warmup_steps={WARMUP}", "checkpoint_period=2", "metrics_file=log", *spelt(keys)
        )
        self.runs[name] = Run({})
        self.trained(name, plan)

    def draw_keys(self, plan):
        keys = {"steps": plan.done + self.random.randint(3, 5)}
        while keys["steps"] == plan.keys["steps"]:
            keys["steps"] += 1
        if not plan.is_cooling and plan.rates[plan.done - 1] > 0.002 and self.random.random() < 0.4:
            keys = {"cooldown_steps": self.random.randint(2, 4)}
        choices = {"learning_rate": [0.005, 0.01, 0.02], "lr_schedule_type": ["linear", "constant"]}
        choices |= {"max_num_checkpoints_to_keep": [1, 2, 3]}
        return keys | {key: self.random.choice(choices[key]) for key in choices if self.random.random() < 0.4}

    def resume(self, name):
        checkpoints = self.runs[name].checkpoints
        plan = copy.deepcopy(checkpoints[max(checkpoints)])
        plan.change(keys := self.draw_keys(plan))
        if self.random.random() < 0.5:
            self.here("train", f"out/{name}/config.yml", *spelt(keys))
        else:
            self.here.resume(f"run_name={name}", *spelt(keys))
        return self.trained(name, plan)

    def branch(self, parent):
        checkpoints = self.runs[parent].checkpoints
        steps = [step for step, plan in checkpoints.items() if step >= WARMUP and not plan.is_cooling]
        if not steps:
            return self.resume(parent)
        name, step = next(self.names), self.random.choice(steps)
        plan = copy.deepcopy(checkpoints[step])
        plan.change(keys := self.draw_keys(plan))
        self.here.resume(f"run_name={name}", f"load_full_state_path=out/{parent}/checkpoints/{step}", *spelt(keys))
        self.runs[name] = Run({}, step + 1)
        return self.trained(name, plan)

    def copy(self, name):
        self.runs[other := next(self.names)] = copy.deepcopy(self.runs[name])
        shutil.copytree(f"out/{name}", f"out/{other}")
        return self.resume(other)

    def move(self, name):
        self.runs[other := next(self.names)] = self.runs.pop(name)
        shutil.move(f"out/{name}", f"out/{other}")
        return self.resume(other)

    def trained(self, name, plan):
        run, stop = self.runs[name], len(plan.rates) if plan.is_cooling else plan.keys["steps"]
        for step in range(plan.done, stop):
            if step % 2 == 0 or step in (run.first_step, stop - 1):
                run.checkpoints[step] = dataclasses.replace(plan, done=step + 1)
        run.checkpoints = dict(sorted(run.checkpoints.items())[-plan.keys["max_num_checkpoints_to_keep"] :])
        logged = metrics(f"out/{name}")
        assert column(logged, "step") == list(range(run.first_step, stop))
        assert column(logged, "learning/current_learning_rate") == pytest.approx(
            plan.rates[run.first_step : stop], rel=1e-5
        )
        assert saved_steps(f"out/{name}") == list(run.checkpoints)
        for step in run.checkpoints:
            assert_opens(Path(f"out/{name}/checkpoints/{step}").absolute())
        return name


def spelt(keys):
    return [f"{key}={value}" for key, value in keys.items()]


def assert_opens(checkpoint):
    verify_records(checkpoint)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    step = restore(checkpoint, {"step": jax.ShapeDtypeStruct((), "int32", sharding=sharding)})["step"]
    assert step == int(checkpoint.name) + 1


def test_no_sequence_of_launches_loses_a_file_or_changes_a_rate_unasked(here):
    machine = Machine(here, seed=0)
    (first,) = machine.runs
    actions = [machine.resume, machine.branch, machine.copy, machine.move] * 4
    machine.random.shuffle(actions)
    for number, action in enumerate(actions):
        name = machine.random.choice(sorted(machine.runs))
        Path("out", name, f"notes-{number}.txt").write_text("mine")
        before, notes = files_in("."), sorted(path.name for path in Path("out", name).glob("notes-*"))
        launched = action(name)
        written = {f"out/{launched}", "out/data_cache", "out/.jax_cache", *(["log"] if launched == first else [])}
        written |= {f"out/{name}"} - {f"out/{other}" for other in machine.runs}  # It has been moved.
        after = files_in(".")
        for path in before.keys() | after.keys():
            assert before.get(path) == after.get(path) or any(map(path.is_relative_to, written)), path
        home = Path("out", name if name in machine.runs else launched)
        assert [(home / note).read_text() for note in notes] == ["mine"] * len(notes)
    for name, run in machine.runs.items():  # This reads every weight.
        for step in run.checkpoints:
            here("export", f"out/{name}/config.yml", f"--step={step}", "--to=model", "--overwrite")
