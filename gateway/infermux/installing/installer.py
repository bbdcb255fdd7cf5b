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

# Each is faster than Vulkan on its kind of card.
_MAKERS_BACKENDS = {"CUDA": "cuda", "ROCm": "rocm", "SYCL": "intel-gpu"}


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
    # The builds in use that infermux did not install. An installed one would come before them.
    unmanaged: Sequence[BuildReport] = ()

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
                folders.activate(found, self._takers(found.report))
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
            has_another = any(unseen.intersection(other.kinds) for other in siblings)
            if has_another or (unseen and build.source == "archive"):
                raise EngineFailed(
                    f"{build.label} sees no {' or '.join(sorted(unseen))} card.",
                    "Check the driver, and that the archive of its runtime lies beside it on disk.",
                )
            self._refuse_a_slower_build(build, report, present)
            new = structs.replace(new, report=report)
        folders.activate(new, self._takers(report))
        return new

    def _takers(self, report: BuildReport) -> list[str]:
        """The engines that are to switch to the build of this report."""

        def has_a_later_build(engine: str) -> bool:
            own = installation(engine)
            return bool(own and own.report and own.report.number > report.number)

        return [e for e in report.engines if self.may_downgrade or not has_a_later_build(e)]

    def _refuse_a_slower_build(
        self, build: Build, report: BuildReport, present: list[Installation]
    ) -> None:
        """One that fails its test now, as it may on a full card, counts as it was recorded."""
        earlier = installation(build.engine)
        earlier = next((one for one in present if earlier and one.name == earlier.name), earlier)
        for before in [earlier.report] if earlier and earlier.report else self.unmanaged:
            if weakness := self._weakness(build, report, before):
                remedy = (
                    f"To have it all the same, first run `infermux engines remove {build.engine}`."
                )
                if not earlier:
                    remedy = "To have infermux use that one, give its folder as --from."
                rival = earlier.build.label if earlier else f"the build at {before.source}"
                raise ConfigError(
                    f"{build.label} {weakness}, so it would be slower than {rival}, which stays"
                    " in use.",
                    remedy,
                )

    def _weakness(self, build: Build, report: BuildReport, before: BuildReport) -> str | None:
        if lost := self._card_kinds(before.card_kinds) - set(report.card_kinds):
            return f"sees no {' or '.join(sorted(lost))} card"
        # A user who names an archive or a folder has chosen its backend.
        if build.source not in ("archive", "folder"):
            for backend in set(before.backends) - set(report.backends):
                if self._card_kinds([_MAKERS_BACKENDS.get(backend, "")]):
                    return f"has no {backend} backend that works"
        gains_a_card = not before.card_kinds and bool(report.card_kinds)
        if report.missing_instructions and not (before.missing_instructions or gains_a_card):
            return f"does not use this CPU's {' or '.join(report.missing_instructions)}"
        return None

    def _card_kinds(self, kinds: Sequence[str]) -> set[str]:
        """Those of `kinds` that this machine has a card of."""
        return {device.kind for device in self.devices if device.kind != CPU}.intersection(kinds)
