"""What follows from the measurements: cost, energy, the place on the roofline, and what limits real training.

A figure that lacks an ingredient is None. Nothing is assumed in its place.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.bench import footing
from anygpu.bench.results import Outcome, Result, Rounds

ESTIMATE = "estimated from --watts"
# Below this share of a step, feeding the device is no limit worth a name.
_NOTICEABLE = 0.1
# Where other programs took this share of the cores, a time may be off by more than its spread.
_BUSY = 0.15
# Two timings of the same work disagree beyond this factor. A wide spread is no excuse: it says the same.
_AGREEMENT = 1.2
# What the time split's waits may add to a step.
_WAIT_SECONDS = 1e-3


def within_noise(first: Rounds, second: Rounds) -> bool:
    return abs(math.log(first.median / second.median)) <= first.spread + second.spread


def lost_its_pages(result: Result) -> bool:
    """Whether PyTorch's CPU was measured while glibc gave its freed memory back to the system."""
    is_affected = result.device.type == "cpu" and result.host.system.startswith("Linux")
    return is_affected and footing.KEEPS_MEMORY not in result.environment


class Placement(NamedTuple):
    operations_per_byte: float
    operations_per_second: float
    #: Of the roof above it.
    share: float
    roof: str


@dataclass(frozen=True, eq=False)
class Entry:
    """One workload of one result."""

    #: The result's letter.
    key: str
    result: Result
    outcome: Outcome

    @property
    def title(self) -> str:
        return f"{self.key}: {self.result.label}"

    @property
    def speed(self) -> float:
        """Samples a second; 0 if it has no time."""
        return self.outcome.samples_per_second or 0.0

    @property
    def busy_host(self) -> bool:
        return bool(self.outcome.throughput and self.outcome.throughput.other_load > _BUSY)

    @property
    def contradictions(self) -> dict[str, float]:
        """The seconds of a step by each other figure that cannot be true together with the throughput."""
        timed, pipeline = self.outcome.throughput, self.outcome.pipeline
        if not (timed and pipeline):
            return {}
        # The time split keeps host and device from working at once, which can double a step. The CPU is both.
        slowest = timed.median * _AGREEMENT * (1 if self.result.device.type == "cpu" else 2) + _WAIT_SECONDS
        fastest, found = timed.median / _AGREEMENT, {}
        if not fastest <= pipeline.phases.step <= slowest:
            found["in the time split"] = pipeline.phases.step
        if pipeline.real and pipeline.real.median < fastest:
            found["with real data"] = pipeline.real.median
        return found

    @property
    def warnings(self) -> list[str]:
        """Why its time is in doubt, whatever it is compared with."""
        doubts = {
            "busy host": self.busy_host,
            "figures disagree": self.contradictions,
            "memory not kept": lost_its_pages(self.result),
        }
        return [name for name, applies in doubts.items() if applies]

    @property
    def real_speed(self) -> float | None:
        real = self.outcome.pipeline and self.outcome.pipeline.real
        return self.outcome.batch / real.median if real and self.outcome.batch else None

    @property
    def limit(self) -> str | None:
        """What holds back training on real data."""
        synthetic, pipeline = self.outcome.throughput, self.outcome.pipeline
        if not (synthetic and pipeline and pipeline.real):
            return None
        phases, noticeable = pipeline.phases, _NOTICEABLE * synthetic.median
        if min(pipeline.real.median - synthetic.median, phases.input + phases.transfer) < noticeable:
            return "training step"
        loading = phases.input / max(self.result.settings.workers, 1)
        # A loader slower than the step is the limit whatever the noise.
        if within_noise(pipeline.real, synthetic) and loading < synthetic.median:
            return "training step"
        if phases.transfer > loading:
            return "transfer to the device"
        computes = pipeline.input_busy_share is None or pipeline.input_busy_share >= 0.5
        return f"input pipeline ({'the host computes' if computes else 'it waits, as for a disk'})"

    @property
    def placement(self) -> Placement | None:
        roofline, work, throughput = self.result.roofline, self.outcome.work, self.outcome.throughput
        if not (roofline and work and work.operations >= 1 and throughput):
            return None
        rates = {rate.asked: rate.operations_per_second for rate in roofline.products}
        # Hidden TF32 runs under TF32's roof.
        names = self.outcome.delivered, self.result.settings.precision, "float32"
        peak = next((rates[name] for name in names if name in rates), roofline.plain_operations_per_second)
        intensity, achieved = work.operations / work.bytes, work.operations / throughput.median
        ceiling = min(peak, intensity * roofline.bytes_per_second)
        return Placement(intensity, achieved, achieved / ceiling, "compute" if ceiling == peak else "bandwidth")

    @property
    def _sensed_watts(self) -> float | None:
        throughput = self.outcome.throughput
        return throughput.energy.watts if throughput and throughput.energy else None

    @property
    def energy_source(self) -> str | None:
        throughput = self.outcome.throughput
        if throughput and throughput.energy:
            return f"measured on {throughput.energy.scope}"
        return ESTIMATE if throughput and self.result.prices.watts else None

    @property
    def samples_per_joule(self) -> float | None:
        watts = self._sensed_watts or self.result.prices.watts
        return self.speed / watts if watts and self.speed else None

    @property
    def _electricity_per_hour(self) -> float | None:
        """Dollars of electricity an hour. The user's watts cover the whole machine, so they come before a sensor's."""
        prices = self.result.prices
        watts = prices.watts or self._sensed_watts
        if prices.electricity == 0:
            return 0.0
        return watts / 1000 * prices.electricity if watts and prices.electricity else None

    @property
    def hourly_costs(self) -> dict[str, float]:
        """Dollars an hour: "rented", "owned", both or neither."""
        prices, costs = self.result.prices, {}
        if prices.price_per_hour:
            costs["rented"] = prices.price_per_hour
        if prices.purchase_price and prices.lifetime_hours and self._electricity_per_hour is not None:
            costs["owned"] = prices.purchase_price / prices.lifetime_hours + self._electricity_per_hour
        return costs if self.speed else {}

    @property
    def samples_per_dollar(self) -> dict[str, float]:
        return {way: 3600 * self.speed / cost for way, cost in self.hourly_costs.items()}

    @property
    def seconds_to_accuracy(self) -> float | None:
        return self.outcome.time_to_accuracy.seconds if self.outcome.time_to_accuracy else None

    @property
    def dollars_to_accuracy(self) -> dict[str, float]:
        seconds = self.seconds_to_accuracy
        return {way: cost * seconds / 3600 for way, cost in self.hourly_costs.items()} if seconds else {}

    def break_even_hours(self, rented: Entry) -> float | None:
        """The hours of use after which buying this is cheaper than renting `rented` for the same work; may be inf."""
        price, electricity = self.result.prices.purchase_price, self._electricity_per_hour
        if not (price and self.speed and "rented" in rented.hourly_costs) or electricity is None:
            return None
        saving = rented.hourly_costs["rented"] * self.speed / rented.speed - electricity
        return price / saving if saving > 0 else math.inf
