"""Choosing among an engine's builds, and testing each before anything uses it. All block."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import structs

from infermux.core.builds import (
    VERSION,
    Build,
    BuildMaker,
    BuildReport,
    Installation,
    installation,
)
from infermux.core.devices import CPU, Device
from infermux.core.errors import ConfigError, EngineFailed, InfermuxError, SourceUnavailable
from infermux.installing import folders
from infermux.runtime.process.oneshot import output_of


def examine(
    found: Installation, maker: BuildMaker | None, devices: Sequence[Device]
) -> BuildReport:
    """Run a build, and raise `EngineFailed` if it does not work on this machine."""
    if maker:
        return maker.examine(found, devices)
    if found.build.check:
        program, *arguments = found.build.check
        output_of([str(found.program(program)), *arguments], {})
    return BuildReport(engines=(found.build.engine,))


@dataclass
class Installer:
    say: Callable[[str], object]
    maker: BuildMaker | None = None
    devices: Sequence[Device] = ()
    # A mirror of conda-forge.
    channel: str | None = None
    # False if the user named no build, so that an engine which has a later one keeps it.
    may_downgrade: bool = True

    def install(self, builds: Sequence[Build]) -> Installation:
        """The first of `builds` that can be had and that works. Until then an earlier one stays."""
        with folders.locked(builds[0].engine):
            present = self._working(builds[0].engine)
            unreachable: set[str] = set()
            failure: InfermuxError | None = None
            for position, build in enumerate(builds):
                if same := self._already_installed(build, present):
                    self.say(f"{same.build.label} is already installed.")
                    return same
                if build.source in unreachable or self._is_needless(build, present):
                    continue
                if failure:
                    self.say(f"{failure.cause} Trying the next build.")
                self.say(f"Installing {build.label} ... {build.drawback}".rstrip())
                try:
                    return self._install(build, builds[position + 1 :], present)
                except (SourceUnavailable, EngineFailed) as error:
                    failure = error
                    if isinstance(error, SourceUnavailable) and build.source:
                        unreachable.add(build.source)
            if failure or not present:
                raise failure or SourceUnavailable("There is no build to install.")
            self.say(f"No build that can be had is better than {present[0].build.label}.")
            return present[0]

    def _working(self, owner: str) -> list[Installation]:
        """The installations in use that pass their test now, each with its new report."""
        engines = self.maker.shared_by if self.maker else (owner,)
        working = []
        for found in {one.name: one for e in engines if (one := installation(e))}.values():
            with contextlib.suppress(EngineFailed):
                report = examine(found, self.maker, self.devices)
                working.append(structs.replace(found, report=report, version=VERSION))
        return working

    def _already_installed(self, build: Build, present: list[Installation]) -> Installation | None:
        for found in present:
            assert found.report
            # One that lacks a part, such as a binding that could not be fetched, is made again.
            if found.build.has_same_files(build) and not found.report.is_incomplete:
                folders.activate(found, self._takers(found.report, present))
                return found
        return None

    def _is_needless(self, build: Build, present: list[Installation]) -> bool:
        """A fallback is needless if a fast build already serves the cards that it would."""
        report = present[0].report if present else None
        if not (build.is_fallback and report) or report.missing_instructions:
            return False
        return self._card_kinds(build.kinds) <= set(report.card_kinds)

    def _install(
        self, build: Build, later: Sequence[Build], present: list[Installation]
    ) -> Installation:
        new = folders.fetch(build, self.say, self.channel)
        if self.maker:
            self.maker.prepare(new, self.say)
            self.say("Testing it ...")
        report = examine(new, self.maker, self.devices)
        if self.maker:
            unseen = self._card_kinds(build.kinds) - set(report.card_kinds)
            siblings = (other for other in later if other.origin == build.origin)
            if any(unseen.intersection(other.kinds) for other in siblings):
                raise EngineFailed(f"{build.label} sees no {' or '.join(sorted(unseen))} card.")
            self._refuse_a_slower_build(build, report, present)
            new = structs.replace(new, report=report)
        folders.activate(new, self._takers(report, present))
        return new

    def _takers(self, report: BuildReport, present: list[Installation]) -> list[str]:
        """The engines that are to switch to the build of this report."""
        later = {p.name for p in present if p.report and p.report.number > report.number}
        return [
            engine
            for engine in report.engines
            if self.may_downgrade or not ((own := installation(engine)) and own.name in later)
        ]

    def _refuse_a_slower_build(
        self, build: Build, report: BuildReport, present: list[Installation]
    ) -> None:
        if not (present and (before := present[0].report)):
            return
        lost = set(before.card_kinds) - set(report.card_kinds)
        gained = set(report.card_kinds) - set(before.card_kinds)
        if lost:
            weakness = f"sees no {' or '.join(sorted(lost))} card"
        elif report.missing_instructions and not (before.missing_instructions or gained):
            weakness = f"does not use this CPU's {' or '.join(report.missing_instructions)}"
        else:
            return
        raise ConfigError(
            f"{build.label} {weakness}, so it would be slower than {present[0].build.label},"
            " which stays in use.",
            f"To have it all the same, first run `infermux engines remove {build.engine}`.",
        )

    def _card_kinds(self, kinds: Sequence[str]) -> set[str]:
        """Those of `kinds` that this machine has a card of."""
        return {device.kind for device in self.devices if device.kind != CPU}.intersection(kinds)
