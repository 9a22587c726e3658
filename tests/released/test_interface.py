"""Whatever a release let programs rely on is still there. Additions pass, and removals and changes fail."""

import json

import pytest

from .project.names import parameters
from .running import RELEASES, run_script

# Each has its upgrade step in the changelog.
INTENDED = {"workflow_app.Schedule() has lost: catch_up = '1h'"}


def breaks(released, today):
    """A fact that is gone breaks a program. So does a new need, whereas a need may go."""
    found = []
    for name, facts in released.items():
        if name not in today:
            found.append(f"{name} is gone")
            continue
        lost, new = set(facts) - set(today[name]), set(today[name]) - set(facts)
        found += [f"{name} has lost: {fact}" for fact in sorted(lost) if not fact.startswith("needs ")]
        found += [f"{name} {fact}" for fact in sorted(new) if fact.startswith("needs ")]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_interface_of_a_release_still_holds(release):
    found = breaks(json.loads((release / "interface.json").read_text()), run_script("interface", release))
    assert not set(found) - INTENDED, "\n".join(found)


def test_there_is_a_release_to_hold():
    assert [release.name for release in RELEASES][:2] == ["0.1.0", "0.2.0"]


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        (lambda self, a, b=1, *, c=2: 0, None),
        (lambda self, a=0, b=1, c=2, *, d=3: 0, None),
        (lambda self, a, b=1: 0, "f has lost: c by keyword"),
        (lambda self, x, b=1, *, c=2: 0, "f has lost: a by keyword"),
        (lambda self, a, b=5, *, c=2: 0, "f has lost: b = 1"),
        (lambda self, a, *, b=1, c=2: 0, "f has lost: b at position 1"),
        (lambda self, a, x=0, b=1, *, c=2: 0, "f has lost: b at position 1"),
        (lambda self, a, b=1, *, c=2, d: 0, "f needs d"),
    ],
)
def test_a_changed_parameter_is_a_break_and_an_added_one_is_not(today, expected):
    found = breaks({"f": parameters(lambda self, a, b=1, *, c=2: 0)}, {"f": parameters(today)})
    assert expected in found if expected else not found


def test_a_removed_name_is_a_break_and_an_added_one_is_not():
    assert breaks({"old": []}, {"new": ["needs a"]}) == ["old is gone"]
