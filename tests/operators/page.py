"""Writes docs/operators.md from the kept verdicts."""


def render(outcomes):
    worst = {}
    for case, outcome in outcomes.items():
        if case.dtype == "float32" and case.check == "values":
            worst.setdefault(outcome.verdict, []).append(f"`{case.name}`")
    sections = (f"## {verdict.capitalize()}\n\n{', '.join(sorted(names))}\n" for verdict, names in worst.items())
    return "\n".join(["# Operators\n", *sections])
