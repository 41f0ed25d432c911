"""Examine this machine: does JAX reach the chips that it has, and if not, why?"""

import dataclasses
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tpufit.console import format_bytes
from tpufit.data.loader import usable_cores
from tpufit.diagnosis import variables
from tpufit.diagnosis.findings import Diagnosis, Finding, counted
from tpufit.diagnosis.host import LOCK_FILE, Holder, Host
from tpufit.diagnosis.logs import diagnose_log
from tpufit.diagnosis.probe import Probe, probe_jax
from tpufit.diagnosis.remedies import REMEDIES, SETUP
from tpufit.hardware.libtpu import Pair

Prober = Callable[[Mapping[str, str]], Probe]

_LITTLE_DISK_BYTES = 1 << 30
_LITTLE_MEMORY_BYTES = 512 << 20


def examine_machine(
    host: Host | None = None, pair: Pair | None = None, prober: Prober = probe_jax
) -> Diagnosis:
    host, pair = host or Host(), pair or Pair.installed()
    chips, service = host.chips(), host.service()
    holders, hidden = host.holders() if chips else ([], 0)
    # With no chips, libtpu would still spend a long time asking the cloud's metadata server.
    environment = {**({} if chips else {"TPU_SKIP_MDS_QUERY": "1"}), **host.environment}
    # A process that holds the TPU must not be raced for it.
    probe = None if holders else prober(environment)
    memory, free_disk = host.memory(), shutil.disk_usage(Path.cwd()).free
    backend, decided_by = host.keras_backend()

    found: dict[str, Finding] = {}
    for finding in (
        *_held(holders),
        *variables.check_variables(host.environment, bool(chips)),
        *_pairing(pair, chips, probe),
        *(_started(host, chips, pair, probe, hidden) if probe else ()),
        *_resources(memory, free_disk),
    ):
        found.setdefault(finding.code, finding)
    if chips and backend != "jax":
        message = f"A plain `import keras` would use {backend} ({decided_by}), not jax."
        found["wrong-backend"] = Finding("wrong-backend", message, f"Begin with:\n{SETUP}", "note")

    on_bus = f"{len(chips)} x TPU {chips[0]}" if chips else "no TPU"
    shown = variables.relevant(host.environment)
    details = [
        ("Service", service or "not Kaggle, Colab or Google Cloud"),
        ("PCI bus", on_bus),
        ("JAX", str(probe) if probe else "not asked, so as not to disturb the holder"),
        ("Versions", f"jax {pair.jax or 'missing'}, libtpu {pair.libtpu or 'not installed'}"),
        ("Keras backend", f"{backend} ({decided_by})"),
        ("Cores", str(usable_cores())),
        *([("Memory", "{1} free of {0}".format(*map(format_bytes, memory)))] if memory else []),
        ("Disk", f"{format_bytes(free_disk)} free in {Path.cwd()}"),
        ("Variables", " ".join(f"{name}={value[:60]}" for name, value in shown.items()) or "none"),
    ]
    facts = {
        "service": service,
        "chips": chips,
        "platform": probe.platform or None if probe else None,
        "devices": probe.devices if probe else None,
        "holders": [{"pid": holder.pid, "command": holder.command} for holder in holders],
        "jax": pair.jax,
        "libtpu": pair.libtpu,
        "keras_backend": backend,
        "cores": usable_cores(),
        "memory_bytes": memory[0] if memory else None,
        "free_disk_bytes": free_disk,
        "variables": shown,
    }
    use = f"JAX runs on {probe}" if probe else "it is in use"
    summary = f"No problem found. This machine has {on_bus}, and {use}."
    return Diagnosis("machine", list(found.values()), summary, details, facts)


def _held(holders: list[Holder]) -> Iterator[Finding]:
    others = [holder for holder in holders if not holder.is_ancestor]
    lines = [f"Process {holder.pid}: {holder.command}" for holder in others or holders]
    if others:
        fix = (
            "If that is not the training that you want, stop it and wait 30 s:\n"
            f"kill {' '.join(str(holder.pid) for holder in others)}"
        )
        message = "\n".join(["Another process holds the TPU, so no second one can use it.", *lines])
        yield Finding("tpu-busy", message, fix, "error")
    elif holders:
        message = (
            "The notebook or program that started doctor holds the TPU, as it should. "
            "Train in it: a `!command` beside it would find the TPU busy."
        )
        yield Finding("tpu-busy", "\n".join([message, *lines]), severity="note")


def _pairing(pair: Pair, chips: list[str], probe: Probe | None) -> Iterator[Finding]:
    if not pair.is_mismatched:
        return
    message = f"jax {pair.jax} pins libtpu {pair.pinned}, but {pair.libtpu} is installed."
    fix = f"Run this and restart Python:\n{pair.install_command}"
    if probe and probe.failure:
        yield Finding("version-mismatch", f"{message} JAX {probe.failure}.", fix, "error")
    elif chips and (probe is None or probe.platform == "tpu"):
        # Kaggle and Colab ship this way.
        message += " The TPU starts all the same; this is the first suspect if Python crashes."
        yield Finding("version-mismatch", message, fix, "note")
    else:
        yield Finding("version-mismatch", f"{message} Loading it can crash Python.", fix)


def _started(
    host: Host, chips: list[str], pair: Pair, probe: Probe, hidden: int
) -> Iterator[Finding]:
    """What follows from how JAX started, when no process is seen to hold the chips."""
    said = [finding for finding in diagnose_log(probe.output) if finding.is_problem]
    causes = [finding for finding in said if finding.code != "cpu-fallback"]
    if probe.platform == "tpu":
        yield from _missing_chips(host, chips, probe)
        return
    if chips and pair.libtpu is None:
        message = (
            f"This machine has {counted(len(chips), 'TPU chip')}, but libtpu is not installed."
        )
        fix = f"Run this and restart Python:\n{pair.install_command}"
        yield Finding("cpu-fallback", message, fix, "error")
    elif not chips and probe.failure and "tpu" in host.environment.get("JAX_PLATFORMS", ""):
        message = "JAX_PLATFORMS asks for a TPU, and there is none on the PCI bus."
        fix = "Choose a TPU in the notebook's settings, or run:\nunset JAX_PLATFORMS"
        yield Finding("accelerator-mismatch", message, fix, "error")
    elif causes and (chips or probe.failure):
        yield from (_with_lock_and_users(cause, host, hidden) for cause in causes)
    elif probe.failure and not pair.is_mismatched:
        waits = " On a slice of several hosts it waits for the others." * ("answer" in str(probe))
        fix = 'To see its whole output:\npython -c "import jax; print(jax.devices())"'
        yield Finding("backend-failed", f"JAX {probe.failure}.{waits}", fix, "error")
    elif chips and not probe.failure:
        message = f"This machine has {counted(len(chips), 'TPU chip')}, but JAX runs on {probe}."
        fix = "To see libtpu's reason:\nJAX_PLATFORMS=tpu tpufit doctor"
        yield _with_lock_and_users(Finding("cpu-fallback", message, fix, "error"), host, hidden)
    elif not probe.failure:
        yield from said
        if host.service() in ("Kaggle", "Colab"):
            message = f"This {host.service()} session has no TPU attached."
            fix = REMEDIES["accelerator-mismatch"]
            yield Finding("accelerator-mismatch", message, fix, "note")


def _with_lock_and_users(finding: Finding, host: Host, hidden: int) -> Finding:
    if finding.code not in ("tpu-busy", "cpu-fallback"):
        return finding
    message = finding.message
    if hidden:
        message += f"\n{hidden} processes of other users are hidden; run doctor with sudo."
    elif host.has_lock_file():
        message += f"\nNo process holds a chip, yet /{LOCK_FILE} exists: the lock is stale."
        fix = f"Wait 30 s in case its owner has just ended, then:\nsudo rm /{LOCK_FILE}"
        return Finding("tpu-busy", message, fix, "error")
    return dataclasses.replace(finding, message=message, line=None)


def _missing_chips(host: Host, chips: list[str], probe: Probe) -> Iterator[Finding]:
    if probe.devices >= len(chips):
        return
    limiting = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_CHIPS_PER_PROCESS_BOUNDS")
    names = [name for name in (*limiting, "TPU_CHIPS_PER_HOST_BOUNDS") if name in host.environment]
    yield Finding(
        "bad-tpu-environment",
        f"The PCI bus has {len(chips)} chips, but JAX sees {counted(probe.devices, 'device')}.",
        f"Unless that is on purpose:\nunset {' '.join(names)}" if names else "Restart the machine.",
    )


def _resources(memory: tuple[int, int] | None, free_disk: int) -> Iterator[Finding]:
    if memory and memory[1] < _LITTLE_MEMORY_BYTES:
        message = f"Only {format_bytes(memory[1])} of the host's memory is available."
        yield Finding("host-out-of-memory", message, REMEDIES["host-out-of-memory"])
    if free_disk < _LITTLE_DISK_BYTES:
        message = f"Only {format_bytes(free_disk)} is free in {Path.cwd()}."
        yield Finding("disk-full", message, "Make room, or keep datasets and runs on another disk.")
