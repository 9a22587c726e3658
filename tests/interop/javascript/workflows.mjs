// Workflows written against the official SDK. `note` keeps a fact for the test to read.
import { WorkflowNonRetryableError, WorkflowRetryAfterError } from "@upstash/workflow";

export const notes = [];
const note = (fact) => void notes.push(fact);
const timesNoted = (fact) => notes.filter((each) => each === fact).length;

// The SDK invokes the workflow whose id replaces the last segment of the parent's URL.
const sibling = (workflowId) => ({ workflowId, options: {} });

export function failureFunction({ context, failStatus, failResponse }) {
  note({ failed: context.workflowRunId, payload: context.requestPayload, failStatus, failResponse });
  return "handled";
}

export const workflows = {
  async sequence(context) {
    const greeting = await context.run("greet", () => `hello ${context.requestPayload.name}`);
    await context.run("nothing", () => {});
    return await context.run("wrap", () => ({ greeting, tenant: context.headers.get("x-tenant") }));
  },

  async sleeps(context) {
    await context.sleep("short", 5);
    await context.sleep("long", "2h");
    await context.sleepUntil("until", context.requestPayload);
    return "awake";
  },

  async group(context) {
    const { url } = context.requestPayload;
    await context.run("before", () => 1);
    const [ran, , called, waited, invoked] = await Promise.all([
      context.run("run", () => "ran"),
      context.sleep("nap", 3),
      context.call("call", { url, method: "POST", body: "called" }),
      context.waitForEvent("wait", "go"),
      context.invoke("invoke", { workflow: sibling("double"), body: 4 }),
    ]);
    return await context.run("after", () => [ran, called.body.body, waited.eventData, invoked.body]);
  },

  async call(context) {
    const { status, body } = await context.call("call", context.requestPayload);
    return { status, body };
  },

  async wait(context) {
    return await context.waitForEvent("wait", context.requestPayload, { timeout: "1h" });
  },

  async notify(context) {
    const { eventId, eventData } = context.requestPayload;
    const { notifyResponse } = await context.notify("tell", eventId, eventData);
    return notifyResponse.map((each) => each.waiter.url);
  },

  async webhook(context) {
    const webhook = await context.createWebhook("hook");
    const { request } = await context.waitForWebhook("first", webhook, "1h");
    const second = await context.waitForWebhook("second", webhook, "5s");
    return [request.method, request.headers.get("x-sender"), await request.text(), second.timeout];
  },

  async double(context) {
    return await context.run("double", () => context.requestPayload * 2);
  },

  async parent(context) {
    const { child, body } = context.requestPayload;
    return await context.invoke("child", { workflow: sibling(child), body, retries: 0 });
  },

  // Fails on its first `failures` attempts, counted over all runs.
  async flaky(context) {
    await context.run("reserve", () => note("reserve"));
    return await context.run("charge", () => {
      note("charge");
      if (timesNoted("charge") <= context.requestPayload.failures) throw new Error("карта отклонена");
      return "charged";
    });
  },

  async refuse(context) {
    await context.run("refuse", () => {
      throw new WorkflowNonRetryableError("never");
    });
  },

  async busy(context) {
    return await context.run("poll", () => {
      note("poll");
      if (timesNoted("poll") === 1) throw new WorkflowRetryAfterError("busy", 7);
      return "ready";
    });
  },

  async quit(context) {
    await context.run("one", () => 1);
    await context.cancel();
  },

  async large(context) {
    const text = await context.run("large", () => "я".repeat(context.requestPayload));
    return await context.run("measure", () => text.length);
  },

  async crowd(context) {
    const member = (n) =>
      context.run(`member ${n}`, async () => {
        note("enter");
        await new Promise((resolve) => setTimeout(resolve, 10));
        note("leave");
        return n;
      });
    return await Promise.all([1, 2, 3].map(member));
  },
};
