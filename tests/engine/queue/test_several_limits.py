import pytest

from workflow_app.models import EngineBacklog, EngineLine, EngineMessage

PROVIDER = ["provider", 0, 2, 60]


def tenant(name, parallelism=0, rate=0):
    return [f"tenant-{name}", parallelism, rate, 600]


def test_every_limit_holds(site, limited, order):
    site.client.trigger_many(limited, [["a", tenant("a", rate=3), PROVIDER]] * 6)
    counts = []
    for seconds in (0, 60, 60, 480, 60):
        site.advance(seconds)
        counts.append(len(order))
    assert counts == [2, 3, 3, 5, 6]


def test_a_message_that_one_limit_holds_uses_up_no_other_and_blocks_nobody(site, limited, order):
    site.client.trigger_many(limited, [["a", tenant("a", rate=1), PROVIDER]] * 20)
    site.settle()
    site.client.trigger_many(limited, [["b", PROVIDER, tenant("b", rate=9)]] * 3)
    site.advance(60)
    assert order == ["a", "b", "b", "b"]
    backlogs = {key.key: key.backlog for key in site.client.flow_keys()}
    assert backlogs == {"tenant-a": 19, "tenant-b": 0, "provider": 0}


def test_tenants_take_turns_at_a_shared_limit(site, limited, order):
    for name in "abc":
        site.client.trigger_many(limited, [[name, tenant(name, parallelism=5), PROVIDER]] * 4)
    site.advance(600)
    assert len(order) == 12
    assert set(order[2:6]) == set("abc")


def test_a_slot_counts_under_each_key_in_whatever_order_they_are_given(site, limited, order, worker):
    x, y, z = (tenant(name, parallelism=1) for name in "xyz")
    site.client.pause(key="tenant-x")
    site.client.pause(key="tenant-y")
    site.client.trigger_many(limited, [["xy", x, y], ["yx", y, x], ["zy", z, y]])
    site.settle()
    site.client.unpause(key="tenant-x")
    site.client.unpause(key="tenant-y")
    one, other = worker(threads=9), worker(threads=9)
    assert (len(one.claim()), other.claim()) == (1, [])
    assert {key.key: key.running for key in site.client.flow_keys()}["tenant-y"] == 1
    one.work()
    assert sorted(order) == ["xy", "yx", "zy"]


def test_nothing_is_left_of_lines_whose_runs_were_canceled(site, limited):
    site.client.trigger_many(limited, [["a", tenant("a", rate=1), PROVIDER]] * 5)
    site.settle()
    site.client.cancel(workflow=limited)
    site.advance(600)
    assert [model.objects.count() for model in (EngineMessage, EngineLine, EngineBacklog)] == [0, 0, 0]


@pytest.mark.parametrize("slots", [1, 3])
def test_a_step_with_two_limits_gets_past_steps_that_keep_each_full(site, limited, order, worker, slots):
    x, y = tenant("x", parallelism=slots), tenant("y", parallelism=slots)
    one = worker(threads=9)
    site.client.trigger_many(limited, [["x", x], ["y", y]] * 30)
    for _ in range(30):
        one.claim([claim for claim in one.claims if not claim.message.flow_key])
    site.client.trigger(limited, ["both", x, y])

    # One ends at a time, so the two keys never have room at the same moment by chance.
    while "both" not in order:
        one.claim(one.claims[:1])

    assert len(order) < 25
    one.work()
    assert len(order) == 61


def test_a_step_with_two_rates_gets_past_steps_that_keep_each_full(site, limited, order):
    x, y = tenant("x", rate=1), tenant("y", rate=1)
    site.client.trigger_many(limited, [["x", x]] * 20)
    site.advance(300)
    site.client.trigger_many(limited, [["y", y]] * 20 + [["both", x, y]])

    site.advance(4 * 600)

    assert "both" in order
