"""Says what the trials found, and what to change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from te_jax._src.cli.cluster.outcome import Outcome, Trial
from te_jax._src.ep import transports

_MOST_NAMED = 8


def choices(trials: Sequence[Trial]) -> dict[str, Any]:
    """`Outcome.choices`, which is empty if no worker got that far."""
    return next((o.choices for trial in trials for o in trial.outcomes if o.choices), {})


def describe(trials: Sequence[Trial]) -> Iterator[str]:
    sections = {"Cluster": _cluster(trials)}
    sections |= {f"The {trial.transport} transport": _transport(trial) for trial in trials}
    for title, rows in sections.items():
        yield title
        yield from (f"  {name:<25} {value}".rstrip() for name, value in rows)
        yield ""
    for trial in trials:
        for process, outcome in trial.unfinished[:1]:
            if outcome.log:
                yield f"The last output of process {process} on the {trial.transport} transport"
                yield from (f"  {line}" for line in outcome.log.splitlines())
                yield ""


def verdict(trials: Sequence[Trial]) -> tuple[bool, list[str]]:
    """It passes if no value was wrong and the transport that training would take works."""
    chosen = choices(trials)
    if not chosen:
        return False, [_what_stopped(trials[0]), _remedy(trials[0])]
    is_auto = chosen["option"] == "auto"
    taken = chosen["auto"] if is_auto else chosen["option"]
    chooser = "auto" if is_auto else "the option ep_transport"
    trial = next(trial for trial in trials if trial.transport == taken)
    others = [other for other in trials if other is not trial]

    state = "works" if trial.works else "does not work"
    advice = [f"The {taken} transport, which {chooser} takes, {state}."]
    for each in trial, *others:
        if each.is_wrong:
            advice.append(
                f"The {each.transport} transport gave wrong values: do not train with it. Run "
                "`python -m te_jax` on the hosts of the processes named above to check their "
                "kernels, and NCCL's own tests to check the links."
            )
        elif each.unfinished:
            advice += [_what_stopped(each), _remedy(each)]
        elif each.refusal and each is trial:
            advice.append(f"{each.refusal}.")

    for other in others:
        setting = f"TE_JAX_EP_TRANSPORT={other.transport}"
        if not other.works:
            if trial.works and other.unfinished and not other.is_wrong:
                advice.append(f"That matters only if you set {setting}.")
        elif not trial.works:
            advice.append(f"Set {setting}: that transport works.")
        elif _seconds(other) < 0.8 * _seconds(trial):
            ratio = _seconds(trial) / _seconds(other)
            advice.append(f"Try {setting}: its exchanges were {ratio:.1f} times as fast.")
    advice += _doubts(trials, chosen)
    return trial.works and not any(each.is_wrong for each in trials), advice


def _found(trials: Sequence[Trial]) -> dict[int, dict[str, str]]:
    return {i: o.found for trial in trials for i, o in enumerate(trial.outcomes) if o.found}


def _some(names: Sequence[Any]) -> str:
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + rest


def _grouped(remarks: Iterable[tuple[int, str]]) -> Iterator[str]:
    """Each remark once, with the processes of which it is true."""
    groups = defaultdict(list)
    for process, remark in remarks:
        groups[remark].append(process)
    for remark, processes in groups.items():
        yield f"{remark} (process{'es' * (len(processes) > 1)} {_some(processes)})"


def _cluster(trials: Sequence[Trial]) -> Iterator[tuple[str, str]]:
    yield "processes", str(len(trials[0].outcomes))
    for name in "host", "devices", "driver", "versions":
        for line in _grouped((i, found[name]) for i, found in _found(trials).items()):
            yield name, line
    if chosen := choices(trials):
        yield "mesh", ", ".join(f"{axis}={size}" for axis, size in chosen["mesh"].items())
        yield "auto takes", chosen["reason"]


def _transport(trial: Trial) -> Iterator[tuple[str, str]]:
    if trial.refusal:
        yield "not tried", trial.refusal
    outcomes = list(enumerate(trial.outcomes))
    for step in dict.fromkeys(step for _, o in outcomes for step in o.errors):
        error = max(o.errors[step][1] for _, o in outcomes if step in o.errors)
        wrong = _grouped((i, o.errors[step][0]) for i, o in outcomes if step in o.wrong_steps)
        where = "; ".join(wrong)
        yield step, f"{f'WRONG in {where}' if where else 'OK'}, relative error {error:.1e}"
    for name, (size, seconds) in _slowest(trial).items():
        speed = f"{size / seconds / 1e9:.3g} GB/s from each rank"
        yield name, f"{speed} ({size / 2**20:.3g} MiB in {seconds * 1e3:.2f} ms)"
    for line in _grouped((i, _ending(o)) for i, o in outcomes if o.ending):
        yield "unfinished", line


def _ending(outcome: Outcome) -> str:
    return f"{outcome.steps[-1]} {outcome.ending}"


def _slowest(trial: Trial) -> dict[str, tuple[float, float]]:
    """Each exchange as the slowest process saw it."""
    speeds = defaultdict(list)
    for outcome in trial.outcomes:
        for name, speed in outcome.speeds.items():
            speeds[name].append(speed)
    return {name: max(seen, key=lambda speed: speed[1]) for name, seen in speeds.items()}


def _seconds(trial: Trial) -> float:
    return sum(seconds for _, seconds in _slowest(trial).values())


def _what_stopped(trial: Trial) -> str:
    process, outcome = trial.unfinished[0]
    ending = _ending(outcome).rstrip(".")
    return f"On the {trial.transport} transport, in process {process}, {ending}."


def _remedy(trial: Trial) -> str:
    _, first = trial.unfinished[0]
    step, is_hung = first.steps[-1], str(first.ending).startswith("hung")
    if any("fallback to NCCL is not allowed" in f"{o.ending}{o.log}" for o in trial.outcomes):
        return f"To let it run, add {transports.FALLBACK_FLAG}=true to XLA_FLAGS."
    if step == "connecting":
        return "Let every host reach the host of process 0 on any port, as NCCL needs too."
    if not first.choices or step.endswith("on one device"):
        return (
            "Nothing was being exchanged. Check the flags and that each GPU has one process, and "
            "run `python -m te_jax` on that host."
        )
    if is_hung:
        return (
            "If the cluster is only slow, raise --timeout. Otherwise check that NCCL_SOCKET_IFNAME "
            "names an interface that joins the hosts, and try CUDA_MODULE_LOADING=EAGER."
        )
    return "Its last output is above. With NCCL_DEBUG=WARN, NCCL adds its own reasons."


def _doubts(trials: Sequence[Trial], chosen: dict[str, Any]) -> Iterator[str]:
    """What suggests that this is not the cluster that the user meant."""
    found = _found(trials).values()
    if chosen["mesh"]["ep"] == 1:
        yield (
            "The expert axis has one device, so NO EXCHANGE WAS TESTED. If you meant several, see "
            "--help for how processes find each other."
        )
    if chosen["platform"] == "cpu" and any(each["driver"] != "none" for each in found):
        yield "This ran on CPUs, though there is an NVIDIA driver. Check JAX's CUDA plugin."
    for name in "devices", "driver", "versions":
        if len({each[name] for each in found}) > 1:
            yield f"The processes differ in their {name}: make them the same."
