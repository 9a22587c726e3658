import pytest
from django.conf.urls.i18n import i18n_patterns
from django.test.utils import override_script_prefix
from django.urls import clear_url_caches, include, path, re_path, reverse
from django.utils import translation
from django.views import View

from workflow_app import Client, WorkflowView
from workflow_app.exceptions import UnknownWorkflow
from workflow_app.host.targets import resolve
from workflow_app.protocol.options import RunOptions


class Flow(WorkflowView):
    def workflow(self, context):
        return context.run("where", lambda: [self.kwargs, self.request.GET.dict(), context.retries])


class Named(Flow):
    retries = 7


class Unnamed(Flow):
    pass


class Nested(Flow):
    pass


class PerTenant(Flow):
    pass


class Translated(Flow):
    pass


class Unmounted(Flow):
    pass


Alias = Named

urlpatterns = [
    path("named/", Named.as_view(), name="named"),
    path("again/", Named.as_view(retries=1), name="again"),
    path("unnamed", Unnamed.as_view(), {"fixed": 1}),
    path("shop/", include(([re_path(r"^v1\.0/nested/?$", Nested.as_view(), name="nested")], "shop"))),
    path("tenants/<int:tenant>/", PerTenant.as_view(), name="per-tenant"),
    path("page/", View.as_view(), name="page"),
    *i18n_patterns(path("translated/", Translated.as_view(), name="translated")),
]


@pytest.fixture
def site(site, settings):
    settings.ROOT_URLCONF = __name__
    site.configure(BASE_URL="https://app.example/prefix")
    return site


@pytest.mark.parametrize(
    "target",
    [
        Named,
        "named",
        f"{__name__}.Named",
        f"{__name__}.Alias",
        "/named/",
        "https://app.example/prefix/named/",
    ],
)
def test_every_way_to_name_a_workflow_gives_its_url_and_defaults(site, target):
    log = site.run(target)

    assert (log.url, log.result) == ("https://app.example/prefix/named/", [{}, {}, 7])


@pytest.mark.parametrize(
    ("target", "path", "result"),
    [
        ("again", "/again/", [{}, {}, 1]),
        (Unnamed, "/unnamed", [{"fixed": 1}, {}, 3]),
        (Nested, "/shop/v1.0/nested", [{}, {}, 3]),
        ("shop:nested", "/shop/v1.0/nested", [{}, {}, 3]),
        ("/tenants/7/?city=Zürich", "/tenants/7/?city=Z%C3%BCrich", [{"tenant": 7}, {"city": "Zürich"}, 3]),
    ],
)
def test_a_workflow_is_found_however_it_is_mounted(site, target, path, result):
    log = site.run(target)

    assert (log.url, log.result) == (f"https://app.example/prefix{path}", result)


@pytest.mark.parametrize("by_path", [False, True])
def test_a_run_triggered_in_one_language_is_delivered_in_any(site, by_path):
    with translation.override("de"):
        run_id = Client().trigger(reverse("translated") if by_path else Translated)
    clear_url_caches()  # a worker in another process has resolved nothing yet

    assert site.finish(run_id).state == "succeeded"


@pytest.mark.parametrize("url", ["https://other.example/named/", "https://app.example/prefixed/named/"])
def test_another_services_url_is_taken_as_it_is_and_has_no_defaults(site, url):
    run_id = Client().trigger(url)

    assert site.log(run_id).url == url
    assert resolve(url) == (url, RunOptions())


@pytest.mark.parametrize(
    "target", ["page", "/page/", "/missing/", "", "os.path", "no.such.Flow", ".Flow", View, None, 7]
)
def test_an_unknown_target_lists_the_known_workflows(site, target):
    with pytest.raises(UnknownWorkflow, match="Known workflows: again, named, per-tenant, "):
        Client().trigger(target)


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        (type("Local", (Unmounted,), {}), "No worker could find Local, which has no URL"),
        ("nmaed", "Did you mean named"),
        (PerTenant, r"takes arguments.*reverse\(\)"),
        ("ftp://app.example/named/", "must start with http"),
    ],
)
def test_a_target_without_a_usable_url_names_the_fix(site, target, advice):
    with pytest.raises(ValueError, match=advice):
        Client().trigger(target)


@pytest.mark.parametrize(("forced", "of_thread"), [("/shop", "/shop"), ("/shop/", "/"), (None, "/shop")])
def test_a_path_may_have_the_script_prefix_that_reverse_adds(site, settings, forced, of_thread):
    settings.FORCE_SCRIPT_NAME = forced
    with override_script_prefix("/shop"):
        target = reverse("per-tenant", args=[7])

    with override_script_prefix(of_thread):
        assert resolve(target + "?a=1")[0] == "https://app.example/prefix/tenants/7/?a=1"
        assert resolve("/shop/v1.0/nested/")[0] == "https://app.example/prefix/shop/v1.0/nested/"
        assert site.run(target).result[0] == {"tenant": 7}
