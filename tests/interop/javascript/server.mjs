// Serves the workflows at /flows/NAME, and lets a test use the SDK's client. It prints its port,
// and exits when its standard input closes.
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { Client, serve } from "@upstash/workflow";
import { failureFunction, notes, workflows } from "./workflows.mjs";

// Without this, the SDK would turn to the hosted service.
if (!process.env.QSTASH_URL?.startsWith("http://127.0.0.1:")) throw new Error("QSTASH_URL must be on loopback.");

const client = new Client({ baseUrl: process.env.QSTASH_URL, token: process.env.QSTASH_TOKEN, retry: false });
const requests = [];

const routes = {
  "/seen": () => Response.json({ requests, notes }),
  "/client": async (request) => {
    const { method, args } = await request.json();
    const owner = method.startsWith("dlq.") ? client.dlq : client;
    return Response.json(await owner[method.replace("dlq.", "")](...args));
  },
};
for (const [name, workflow] of Object.entries(workflows)) {
  const { handler } = serve(workflow, { failureFunction, disableTelemetry: true });
  routes[`/flows/${name}`] = (request) => {
    requests.push(request.headers.get("upstash-workflow-runid"));
    return handler(request);
  };
}

async function answer(incoming) {
  const { method, headers } = incoming;
  const url = new URL(incoming.url, `http://${headers.host}`);
  const body = method === "GET" ? undefined : await buffer(incoming);
  try {
    return await routes[url.pathname](new Request(url, { method, headers, body }));
  } catch (error) {
    return new Response(String(error), { status: 500 });
  }
}

const server = createServer(async (incoming, outgoing) => {
  const response = await answer(incoming);
  outgoing.writeHead(response.status, Object.fromEntries(response.headers));
  outgoing.end(Buffer.from(await response.arrayBuffer()));
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
// Standard output is only for the port.
console.info = console.error;
