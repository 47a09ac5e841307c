"""The words and numbers that the terminal and the page both show. All of it is plain text."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from anygpu.bench.comparison import Group, host_text
from anygpu.bench.figures import Entry
from anygpu.bench.results import PHASES, Result


def number(value: float) -> str:
    """Prints three digits, or all those before the point up to a million."""
    if value >= 1e6:
        return _scaled(value / 1e6, 1000, ["million", "billion"]) if value < 1e12 else f"{value:.2e}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def _scaled(value: float, step: int, units: list[str]) -> str:
    power = min(max(math.floor(math.log(value, step)), 0), len(units) - 1) if value > 0 else 0
    return f"{number(value / step**power)} {units[power]}"


def duration(seconds: float) -> str:
    return f"{number(seconds)} s" if seconds >= 1 else _scaled(seconds * 1e6, 1000, ["µs", "ms"])


def size(count: float) -> str:
    return _scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def rate(operations: float) -> str:
    return _scaled(operations / 1e6, 1000, ["MFLOP/s", "GFLOP/s", "TFLOP/s"])


def speed(entry: Entry) -> str:
    assert entry.outcome.throughput
    spread = entry.outcome.throughput.spread
    return f"{number(entry.speed)} ±{spread:.{int(spread < 0.1)}%}"


def _start(entry: Entry) -> str | None:
    timed = entry.outcome.throughput
    return f"{duration(timed.compile_seconds)}, {duration(timed.warm_up_seconds)}" if timed else None


def _replaced(entry: Entry) -> str | None:
    timed = entry.outcome.throughput
    return ", ".join(map(duration, timed.replaced_seconds)) if timed else None


def _gate(entry: Entry) -> str | None:
    gate = entry.outcome.gate
    return f"{gate.gradient_error:.0e} (limit {gate.gradient_limit:.0e})" if gate else None


def _largest_batch(entry: Entry) -> str | None:
    found = entry.outcome.largest_batch
    return f"{found.samples:,}" + f" ({found.method})" * (found.method != "tried") if found else None


def shares(entry: Entry) -> dict[str, float]:
    seconds = entry.outcome.pipeline.phases.model_dump() if entry.outcome.pipeline else {}
    return {phase: each / sum(seconds.values()) for phase, each in seconds.items()}


def _phase(phase: str) -> Callable[[Entry], str | None]:
    def cell(entry: Entry) -> str | None:
        pipeline = entry.outcome.pipeline
        if not pipeline or (phase == "input" and not pipeline.data):
            return None
        return f"{duration(getattr(pipeline.phases, phase))} ({shares(entry)[phase]:.0%})"

    return cell


def _placement(entry: Entry) -> str | None:
    place = entry.placement
    return f"{rate(place.operations_per_second)}, {place.share:.0%} of the {place.roof} roof" if place else None


def _accuracy(entry: Entry) -> str | None:
    learned = entry.outcome.time_to_accuracy
    if not learned:
        return None
    times, goal = [each.seconds for each in learned.attempts if each.reached], f"{100 * learned.target:g}%"
    seeds = f"{len(times)} of {len(learned.attempts)} seeds"
    if learned.seconds is None:
        return f"missed {goal} ({seeds} reached it; the best was {max(each.accuracy for each in learned.attempts):.1%})"
    return f"{duration(learned.seconds)} to {goal} ({seeds}: {number(min(times))} to {number(max(times))} s)"


def _by_way(values: dict[str, float], prefix: str = "") -> str:
    return ", ".join(f"{prefix}{number(value)} {way}" for way, value in values.items())


_FIGURES: dict[str, Callable[[Entry], str | None]] = {
    "Real data, samples/s": lambda entry: number(entry.real_speed) if entry.real_speed else None,
    "Limited by": lambda entry: entry.limit,
    "Compile, warm-up": _start,
    "Timed again, after steps of": _replaced,
    "Gradient error": _gate,
    "Peak memory": lambda entry: size(entry.outcome.peak_bytes) if entry.outcome.peak_bytes else None,
    "Largest batch": _largest_batch,
    **{phase.capitalize(): _phase(phase) for phase in PHASES},
    "Roofline": _placement,
    "Time to accuracy": _accuracy,
    "Cost to accuracy": lambda entry: _by_way(entry.dollars_to_accuracy, "$"),
    "Samples a dollar": lambda entry: _by_way(entry.samples_per_dollar),
    "Samples a joule": lambda entry: (
        f"{number(entry.samples_per_joule)} ({entry.energy_source})" if entry.samples_per_joule else None
    ),
}


def group_rows(group: Group) -> dict[str, list[str]]:
    """By figure, a cell for each entry in rank order. A figure that none has is left out."""
    ranked = group.ranked
    rows: dict[str, list[str | None]] = {
        "Samples/s": [speed(entry) for entry in ranked],
        f"Ratio to {group.entries[0].key}": [f"{number(r)}x" if (r := group.ratio(each)) else None for each in ranked],
        "Flags": ["; ".join(group.flags(entry)) for entry in ranked],
    }
    rows |= {name: [cell(entry) for entry in ranked] for name, cell in _FIGURES.items()}
    rows["Buying beats renting"] = [group.break_even(entry) for entry in ranked]
    return {name: [cell or "" for cell in cells] for name, cells in rows.items() if any(cells)}


def _ceilings(result: Result) -> Iterator[str]:
    if roofline := result.roofline:
        yield f"{number(roofline.bytes_per_second / 1e9)} GB/s"
        yield f"plain {rate(roofline.plain_operations_per_second)}"
        for each in roofline.products:
            delivered = f" (delivers {each.delivered})" * (each.delivered != each.asked)
            yield f"{each.asked}{delivered} {rate(each.operations_per_second)}" + " on matrix units" * each.matrix_units


def result_facts(result: Result) -> dict[str, str]:
    device = result.device
    memory = size(device.memory_bytes) if device.memory_bytes else ""
    facts = {
        "Device": ", ".join(filter(None, [f"{device.type}: {device.name}", memory, device.driver])),
        "Host": f"{host_text(result)}, {result.host.system}",
        "Ceilings": "; ".join(_ceilings(result)),
        "Versions": ", ".join(f"{name} {version}" for name, version in result.versions.items()),
        "Date": result.date,
        "Command": result.command,
    }
    return {name: text for name, text in facts.items() if text}
