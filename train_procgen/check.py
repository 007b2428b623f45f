"""Check that this installation computes correctly on every rank's device, and how fast."""

from collections.abc import Sequence
from typing import Any

from train_procgen.cli.command import run_command
from train_procgen.cli.flags import Flags
from train_procgen.cli.screen import say, show_table
from train_procgen.errors import RunError
from train_procgen.runtime.ranks import Ranks
from train_procgen.settings.training import ComputeConfig
from train_procgen.storage.record import package_versions
from train_procgen.training.self_check import RankReport, check


def run_check(given: dict[str, Any], world: Ranks) -> None:
    reports = check(ComputeConfig.pick(given), world)
    if world.is_root:
        say("".join(f"{name:<16}{version}\n" for name, version in package_versions().items()))
        header = ["rank", "host", "threads", "device", "kernel", "precision"]
        rows = [[str(rank), *_cells(report)] for rank, report in enumerate(reports)]
        show_table([*header, "steps/s"], rows, text_columns=len(header))
        say("The errors are relative to TensorFlow's float32 on the CPU.")
        ranks = [f"rank {rank}" for rank in range(len(reports))]
        rows = [_errors(name, reports) for name in reports[0].comparisons]
        show_table(["", "allowed", *ranks], rows, text_columns=1)
        wrong = [
            f"{name} on {rank}"
            for rank, report in zip(ranks, reports, strict=True)
            for name, comparison in report.comparisons.items()
            if comparison.has_failed
        ]
        if wrong:
            raise RunError(
                f"these do not agree with the CPU, so do not train on them: {'; '.join(wrong)}"
            )
        say("All agree.")
    world.exchange(None)


def _errors(name: str, reports: list[RankReport]) -> list[str]:
    found = [report.comparisons[name] for report in reports]
    errors = [f"{each.error:.1g}{' WRONG' if each.has_failed else ''}" for each in found]
    return [name, f"{found[0].allowed:g}", *errors]


def _cells(report: RankReport) -> list[str]:
    compute = report.compute
    return [
        report.host,
        f"{compute.threads} of {report.cores}",
        report.device + (", XLA" if compute.xla else ""),
        ", ".join(filter(None, (compute.kernel, compute.instructions))),
        compute.precision,
        f"{report.speed:,.0f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags("check", f"{__doc__} Run it alone or under mpiexec. A mismatch exits with 1.")
    flags.add_group(ComputeConfig)
    run_command(flags, run_check, argv)


if __name__ == "__main__":
    main()
