"""Groups the findings that several targets share, so that a report shows each once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from kxlab.model.findings import Finding
from kxlab.model.result import Target


@dataclass(frozen=True)
class FindingGroup:
    """One key. A report shows the lines and the log of `finding`, which is that of `target`."""

    finding: Finding
    target: Target
    # The first message is that of `finding`. Others differ, for example, in an amount.
    targets_by_message: dict[str, list[Target]]


def group_findings(
    targets: Sequence[Target], get_findings: Callable[[Target], Iterable[Finding]]
) -> list[FindingGroup]:
    """Group by key. Each target's first finding sorts first, so that truncation hides no target."""
    groups: dict[tuple[str, int], FindingGroup] = {}
    leading_keys = set()
    for target in targets:
        # With --each-patch, a target has a key once for each patch that causes it.
        occurrence_counts: Counter[str] = Counter()
        for index, finding in enumerate(get_findings(target)):
            key = finding.key or finding.message
            occurrence_counts[key] += 1
            group_key = key, occurrence_counts[key]
            group = groups.setdefault(group_key, FindingGroup(finding, target, {}))
            # Only the targets that compile single objects look for the commit.
            if finding.commit and not group.finding.commit:
                attributed_finding = msgspec.structs.replace(group.finding, commit=finding.commit)
                groups[group_key] = replace(group, finding=attributed_finding)
            group.targets_by_message.setdefault(finding.message, []).append(target)
            if index == 0:
                leading_keys.add(group_key)
    return [groups[key] for key in sorted(groups, key=lambda key: key not in leading_keys)]
