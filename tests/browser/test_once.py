"""A double click and Back, as a browser really makes them."""

from playwright.sync_api import expect

# The browser drops the first request's answer for the second's.
TWICE = "button => { button.click(); setTimeout(() => button.click(), 15); }"


def test_a_rerun_is_made_once_under_a_double_click_and_after_back(page, served):
    page.goto(served["Admin"] + "?state=succeeded&workflow=checkout")
    page.locator(".field-run a").first.click()
    original = page.url
    page.get_by_role("link", name="Rerun from a step").click()
    page.get_by_label("From the step").select_option("reserve")

    page.get_by_role("button", name="Rerun from a step").evaluate(TWICE)
    expect(page.locator(".messagelist")).to_contain_text("Rerun from the step “reserve” as")
    page.go_back()
    page.get_by_label("From the step").select_option("reserve")
    page.get_by_role("button", name="Rerun from a step").click()

    expect(page.locator("#container")).to_contain_text("this form has been sent before")
    page.goto(original)
    expect(page.get_by_text("Rerun as", exact=True)).to_have_count(1)


def test_a_double_click_approves_an_order(page, served):
    page.goto(served["Admin"].replace("workflow_app/workflowrun", "shop/order"))
    page.get_by_role("link", name="Review").first.click()

    page.get_by_role("button", name="Approve").evaluate(TWICE)

    expect(page.locator(".messagelist")).to_contain_text("You approved this order.")
    expect(page.locator(".messagelist")).not_to_contain_text("changed nothing")


def test_long_labels_and_ids_neither_cut_the_list_nor_widen_a_page(page, served):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(served["Admin"])
        page.locator("a.wf-label").first.evaluate("each => each.textContent = crypto.randomUUID().repeat(3)")
        assert page.locator(".results").evaluate("each => each.scrollWidth <= each.clientWidth")
        page.locator(".field-run a").first.click()
        page.locator(".breadcrumbs").evaluate("each => each.append('x'.repeat(200))")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
