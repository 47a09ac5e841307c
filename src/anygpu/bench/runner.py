"""Leads a run from the command's own process, which never touches the device. The result is saved after each stage."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from anygpu.bench import files, gate, precision, provenance
from anygpu.bench.errors import BadInput
from anygpu.bench.figures import Entry
from anygpu.bench.plan import Plan
from anygpu.bench.process import Process, ProcessError
from anygpu.bench.reference import Reference
from anygpu.bench.results import Outcome, Result, TimeToAccuracy
from anygpu.bench.worker import Worker
from anygpu.bench.workloads import Workload
from anygpu.runtime.anonymity import anonymous

#: How often figures that disagree are measured again, before they are left to be flagged.
_REPEATS = 2


class Runner:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._plan, self._settings, self._say = plan, plan.settings, say
        worker = partial(Worker, settings=plan.settings, folder=plan.folder)
        self._device = Process(plan.settings.device, worker, plan.patience)
        self._reference = Process("the CPU reference", Reference, plan.patience)
        self._file = plan.output and files.ResultFile(plan.output, say)
        #: What has been measured so far; None until the device has answered.
        self.result: Result | None = None

    def run(self) -> Result:
        with contextlib.closing(self._device), contextlib.closing(self._reference):
            result = self.result = self._begin()
            for workload in self._plan.workloads:
                outcome = Outcome(name=workload.name, about=workload.about, recipe=workload.identity)
                result.workloads.append(outcome)
                self._save()
                self._workload(workload, outcome, result)
            if "roofline" not in self._settings.skip:
                self._say("roofline")
                try:
                    result.roofline = self._device.ask("roofline")
                except ProcessError as error:
                    result.notes += [f"No roofline: {anonymous(str(error))}"]
            result.complete = True
            self._save()
        return result

    def _begin(self) -> Result:
        plan, prices = self._plan, self._plan.prices
        self._device.send("describe")
        self._reference.send("wake")
        host = provenance.host(torch.get_num_threads())
        try:
            facts, host.threads, has_sensor = self._device.receive()
            self._reference.receive()
        except ProcessError as error:
            raise BadInput(str(error)) from None
        if prices.electricity and not (prices.watts or has_sensor):
            raise BadInput("--electricity needs --watts here, since no power sensor was found for this device")
        facts.name = facts.name or host.processor
        self._say(f"{self._settings.device}: {facts.name}")
        return Result(
            label=plan.label or f"{facts.type} on {host.processor if facts.on_processor else facts.name}",
            date=datetime.datetime.now(datetime.UTC).date().isoformat(),
            command=provenance.command(plan.workloads, self._settings, prices, bool(plan.folder)),
            host=host,
            device=facts,
            versions=provenance.versions(),
            environment=provenance.environment() | self._device.footing,
            settings=self._settings,
            prices=prices,
            workloads=[],
        )

    def _save(self) -> None:
        if self._file and self.result:
            text = self.result.model_dump_json(indent=1, exclude_none=True) + "\n"
            self._file.save(text, has_succeeded=self.result.has_succeeded)

    def _stage(self, outcome: Outcome, field: str, request: str, *arguments: Any) -> None:
        setattr(outcome, field, self._device.ask(request, *arguments))
        self._save()

    def _workload(self, workload: Workload, outcome: Outcome, result: Result) -> None:
        wanted = "largest-batch" not in self._settings.skip and not self._settings.quick
        # Trying batches until the host's own memory runs out would endanger every other program.
        tries = wanted and not result.device.shares_memory
        try:
            if self._check(workload, outcome) and self._time(outcome):
                if wanted and not tries and outcome.peak_bytes:
                    self._stage(outcome, "largest_batch", "estimate_largest_batch", outcome.peak_bytes)
                if "pipeline" not in self._settings.skip:
                    self._feed(outcome, result)
                self._learn(workload, outcome)
                if tries:
                    self._say(f"{outcome.name}: largest batch")
                    self._stage(outcome, "largest_batch", "search_largest_batch")
                outcome.status = "finished"
        except ProcessError as error:
            outcome.status, outcome.cause = error.fate, anonymous(str(error))
            self._say(f"{outcome.name}: {error}")
            # Whatever the failure left behind must not reach the next workload.
            self._device.close()
            self._reference.close()
            if tries and error.fate == "out of memory" and not outcome.throughput:
                with contextlib.suppress(ProcessError):
                    self._device.ask("load", workload)
                    self._stage(outcome, "largest_batch", "search_largest_batch")
                self._device.close()
        if workload.isolated:
            self._device.close()
            self._reference.close()
        self._save()

    def _check(self, workload: Workload, outcome: Outcome) -> bool:
        self._say(f"{outcome.name}: checking against the CPU")
        self._reference.send("load", workload, self._settings.batch)
        outcome.batch = self._device.ask("load", workload)
        self._reference.receive()
        random, convolves = self._reference.ask("answer")
        operations = ["matmul"] + ["convolution"] * convolves
        outcome.probes = {operation: self._device.ask("probe", operation) for operation in operations}
        outcome.delivered = precision.coarsest(probe.delivered for probe in outcome.probes.values())
        # A product that is simply wrong must not buy itself the tolerance of a coarse precision.
        allowed = "bfloat16" if outcome.delivered == "below bfloat16" else outcome.delivered
        expectation, outcome.work = self._reference.ask("expectation", allowed, self._settings.precision)
        observation, fallbacks = self._device.ask("first_step", random)
        outcome.notes = [*map(anonymous, fallbacks), *["Checked with dropout off"] * random]
        verdict = outcome.gate = gate.judge(observation, expectation)
        if not verdict.passed:
            error, limit = f"{verdict.worst_error:.1e}", f"{verdict.worst_limit:.1e}"
            self._wrong(outcome, f"{verdict.worst} differs from the CPU's by {error}, where rounding explains {limit}")
        return verdict.passed

    def _wrong(self, outcome: Outcome, cause: str) -> None:
        outcome.status, outcome.cause = "wrong", cause
        self._say(f"{outcome.name}: {cause}")

    def _time(self, outcome: Outcome) -> bool:
        self._say(f"{outcome.name}: timing")
        self._stage(outcome, "throughput", "throughput")
        if outcome.throughput:
            self._stage(outcome, "peak_bytes", "peak_bytes")
        else:
            self._wrong(outcome, "the loss was no longer finite after the timed steps")
        return bool(outcome.throughput)

    def _feed(self, outcome: Outcome, result: Result) -> None:
        """Measures the pipeline. If that contradicts the throughput, either may be at fault, so both are repeated."""
        self._stage(outcome, "pipeline", "pipeline")
        for _ in range(_REPEATS):
            if not ((earlier := outcome.throughput) and Entry("", result, outcome).contradictions):
                return
            self._say(f"{outcome.name}: timing again, since its figures disagree")
            if not (timed := self._device.ask("throughput")):
                return
            timed.first_step_seconds, timed.warm_up_seconds = earlier.first_step_seconds, earlier.warm_up_seconds
            timed.replaced_seconds = [*earlier.replaced_seconds, earlier.median]
            outcome.throughput = timed
            self._stage(outcome, "pipeline", "pipeline")

    def _learn(self, workload: Workload, outcome: Outcome) -> None:
        target = self._plan.target(workload)
        if target is None:
            if self._plan.folder and workload.target and "accuracy" not in self._settings.skip:
                outcome.notes += ["No time to accuracy: on your own images, that needs --target"]
            return
        data, attempts = self._device.ask("learnable_data"), []
        if data is None:
            outcome.notes += ["No time to accuracy: that needs dataset(), held_out() and the job's `scores`"]
            return
        for seed in range(1, self._settings.seeds + 1):
            self._say(f"{outcome.name}: training to {target:.1%} from seed {seed}")
            attempts.append(self._device.ask("attempt", target, seed))
            outcome.time_to_accuracy = TimeToAccuracy(data=data, target=target, attempts=attempts)
            self._save()
