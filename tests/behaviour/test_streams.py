import pytest

from workflow_app import RunNotFound, steps

from .helpers import Work


def read(site, run_id, **options):
    return [(each.kind, each.value) for each in site.client.stream(run_id, **options)]


def talker(site, work, **options):
    @site.serve
    def flow(context):
        def talk():
            context.emit(f"try {work.calls}")
            context.emit({"line": "a\nb"})
            return work()

        context.run("greet", lambda: context.emit("hello"))
        context.run("talk", talk, **options)

    return flow


@pytest.mark.parametrize("atomic", [False, True])
def test_a_later_reader_gets_nothing_of_a_failed_attempt(site, atomic):
    run_id = site.run(talker(site, Work(failures=2), atomic=atomic)).run_id

    *data, end = site.client.stream(run_id)

    assert [(each.step, each.value) for each in data] == [
        ("greet", "hello"),
        ("talk", "try 2"),
        ("talk", {"line": "a\nb"}),
    ]
    assert (end.kind, end.value) == ("end", "succeeded")
    assert data[0].offset < data[1].offset < data[2].offset == end.offset
    assert data[0].attempt != data[1].attempt == data[2].attempt
    assert read(site, run_id, after=data[1].offset)[-2:] == [("data", {"line": "a\nb"}), ("end", "succeeded")]


def test_it_follows_a_run_through_two_resumes(site):
    first = site.run(talker(site, Work(failures=2)), retries=0).run_id
    assert read(site, first) == [("data", "hello"), ("end", "failed")]

    last = site.finish(site.client.resume(site.finish(site.client.resume(first)).run_id)).run_id

    expected = [("data", "hello"), ("data", "try 2"), ("data", {"line": "a\nb"}), ("end", "succeeded")]
    assert read(site, first) == read(site, last) == expected


def test_members_of_a_group_share_it(site):
    @site.serve
    def flow(context):
        context.parallel(*(steps.Run("say", lambda n=n: context.emit(n)) for n in range(3)))

    *data, _ = site.client.stream(site.run(flow).run_id)
    assert (sorted(each.value for each in data), [each.offset for each in data]) == ([0, 1, 2], [1, 2, 3])


def test_progress_between_steps_reaches_a_reader(site):
    @site.serve
    def flow(context):
        for number in range(3):
            context.run("work", int)
            context.progress(number)
        context.sleep("pause", 1)

    assert read(site, site.run(flow).run_id) == [("progress", 2), ("end", "succeeded")]


def test_a_reader_can_give_up(site):
    run_id = site.start(site.serve(lambda context: context.sleep("pause", "1h"), "flow"))
    with pytest.raises(TimeoutError, match="has not ended yet"):
        read(site, run_id, timeout=0)
    with pytest.raises(RunNotFound):
        read(site, "nobody")


@pytest.mark.parametrize(
    ("emit", "words"),
    [
        (lambda context: context.emit("outside"), "belongs to a step"),
        (lambda context: context.run("a", lambda: context.emit(object())), "is not JSON"),
        (lambda context: context.run("a", lambda: context.emit("x" * 300_000)), "context.emit"),
        (
            lambda context: context.run("a", lambda: [context.emit("x" * 9000) for _ in range(12)]),
            "stream is above",
        ),
        (
            lambda context: [context.run("a", lambda: context.emit("x" * 9000)) for _ in range(12)],
            "stream is above",
        ),
    ],
)
def test_what_cannot_be_emitted_fails_the_run_at_once(site, emit, words):
    site.configure(MAX_HISTORY_SIZE=100_000)
    log = site.run(site.serve(emit, "flow"))
    assert (words in log.error, len(log.failed_attempts)) == (True, 1), log.error
