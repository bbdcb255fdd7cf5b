"""Choosing among an engine's builds, and testing each before anything uses it. These block."""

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

# The kind of card that each vendor's backend serves. Each is faster there than Vulkan.
_VENDOR_BACKEND_KINDS = {"CUDA": "cuda", "ROCm": "rocm", "SYCL": "intel-gpu"}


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
    # False if the user named no build. An engine that has a newer build then keeps it.
    may_downgrade: bool = True
    # The builds in use that infermux did not install. Installing one would override them.
    unmanaged: Sequence[BuildReport] = ()

    def install(self, builds: Sequence[Build]) -> Installation:
        """Install the first reachable build that works. Any earlier one serves until then."""
        with folders.locked(builds[0].engine):
            current = self._working_installations(builds[0].engine)
            unreachable: set[str] = set()
            failure: InfermuxError | None = None
            for position, build in enumerate(builds):
                if same := self._already_installed(build, current):
                    self.say(f"{same.build.label} is already installed.")
                    return same
                if build.source in unreachable or self._is_needless_fallback(build, current):
                    continue
                if failure:
                    self.say(f"{failure.cause} Trying the next build.")
                self.say(f"Installing {build.label} ... {build.drawback}".rstrip())
                try:
                    return self._install(build, builds[position + 1 :], current)
                except (SourceUnavailable, EngineFailed) as error:
                    failure = error
                    if isinstance(error, SourceUnavailable) and build.source:
                        unreachable.add(build.source)
            if failure or not current:
                raise failure or SourceUnavailable("There is no build to install.")
            self.say(f"No build that can be had is better than {current[0].build.label}.")
            return current[0]

    def _working_installations(self, owner: str) -> list[Installation]:
        """Test the installations in use, and return those that pass, each with a fresh report."""
        engines = self.maker.shared_by if self.maker else (owner,)
        working = []
        for found in {one.name: one for e in engines if (one := installation(e))}.values():
            with contextlib.suppress(EngineFailed):
                report = examine(found, self.maker, self.devices)
                working.append(structs.replace(found, report=report, version=VERSION))
        return working

    def _already_installed(self, build: Build, current: list[Installation]) -> Installation | None:
        for found in current:
            assert found.report
            # An incomplete installation, such as one without its binding, is installed again.
            if found.build.has_same_files(build) and not found.report.is_incomplete:
                folders.activate(found, self._engines_to_switch(found.report))
                return found
        return None

    def _is_needless_fallback(self, build: Build, current: list[Installation]) -> bool:
        """Whether `build` is a fallback for cards that a fast installed build already serves."""
        report = current[0].report if current else None
        if not (build.is_fallback and report) or report.missing_instructions:
            return False
        return self._present_card_kinds(build.kinds) <= set(report.card_kinds)

    def _install(
        self, build: Build, later: Sequence[Build], current: list[Installation]
    ) -> Installation:
        new = folders.fetch(build, self.say, self.channel)
        if self.maker:
            self.maker.prepare(new, self.say)
            self.say("Testing it ...")
        report = examine(new, self.maker, self.devices)
        if self.maker:
            unseen = self._present_card_kinds(build.kinds) - set(report.card_kinds)
            siblings = (other for other in later if other.origin == build.origin)
            has_another = any(unseen.intersection(other.kinds) for other in siblings)
            if has_another or (unseen and build.source == "archive"):
                raise EngineFailed(
                    f"{build.label} sees no {' or '.join(sorted(unseen))} card.",
                    "Check the driver, and that the archive of its runtime lies beside it on disk.",
                )
            self._refuse_a_slower_build(build, report, current)
            new = structs.replace(new, report=report)
        folders.activate(new, self._engines_to_switch(report))
        return new

    def _engines_to_switch(self, report: BuildReport) -> list[str]:

        def has_a_later_build(engine: str) -> bool:
            own = installation(engine)
            return bool(own and own.report and own.report.number > report.number)

        return [e for e in report.engines if self.may_downgrade or not has_a_later_build(e)]

    def _refuse_a_slower_build(
        self, build: Build, report: BuildReport, current: list[Installation]
    ) -> None:
        """Raise `ConfigError` if `build` would be slower than the build in use.

        If the build in use fails its test, as it may on a full card, its stored report is used.
        """
        earlier = installation(build.engine)
        earlier = next((one for one in current if earlier and one.name == earlier.name), earlier)
        for before in [earlier.report] if earlier and earlier.report else self.unmanaged:
            if reason := self._why_slower(build, report, before):
                remedy = (
                    f"To have it all the same, first run `infermux engines remove {build.engine}`."
                )
                if not earlier:
                    remedy = "To have infermux use that one, give its folder as --from."
                kept = earlier.build.label if earlier else f"the build at {before.source}"
                raise ConfigError(
                    f"{build.label} {reason}, so it would be slower than {kept}, which stays"
                    " in use.",
                    remedy,
                )

    def _why_slower(self, build: Build, report: BuildReport, before: BuildReport) -> str | None:
        if lost := self._present_card_kinds(before.card_kinds) - set(report.card_kinds):
            return f"sees no {' or '.join(sorted(lost))} card"
        # A user who names an archive or a folder has chosen its backend.
        if build.source not in ("archive", "folder"):
            for backend in set(before.backends) - set(report.backends):
                if self._present_card_kinds([_VENDOR_BACKEND_KINDS.get(backend, "")]):
                    return f"has no {backend} backend that works"
        gains_a_card = not before.card_kinds and bool(report.card_kinds)
        if report.missing_instructions and not (before.missing_instructions or gains_a_card):
            return f"does not use this CPU's {' or '.join(report.missing_instructions)}"
        return None

    def _present_card_kinds(self, kinds: Sequence[str]) -> set[str]:
        """Return the `kinds` that this machine has a card of."""
        return {device.kind for device in self.devices if device.kind != CPU}.intersection(kinds)
