// The client verifies the order of events. The service is tests/support/front_end_app.py.
import assert from "node:assert/strict";
import { test } from "node:test";
import { HttpAgent } from "@ag-ui/client";
import { getJson, post, url, waitUntil } from "./support.js";

// The client warns about each field or event that is not in the protocol.
console.warn = (...message) => assert.fail(message.join(" "));

function createAgent(threadId = crypto.randomUUID(), path = "/ag") {
  const agent = new HttpAgent({ url: url + path, threadId });
  agent.events = [];
  agent.subscribe({ onEvent: ({ event }) => void agent.events.push(event) });
  return agent;
}

function ask(agent, content, parameters) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  return agent.runAgent(parameters);
}

const createReloadedAgent = ({ threadId }) => createAgent(threadId, `/ag/${threadId}/stream`);
const hasEvent = (agent, type) => agent.events.some((event) => event.type === type);
const getOutcome = (agent) => agent.events.at(-1).outcome;
const describeMessages = (messages) =>
  messages
    .filter((message) => message.role !== "activity")
    .map(({ role, content, toolCalls = [] }) => [role, content ?? "", ...toolCalls.map((c) => c.function.arguments)]);

async function assertReloadIsEqual(agent) {
  const page = createReloadedAgent(agent);
  await page.runAgent();
  const expected = describeMessages(agent.messages);
  assert.deepEqual(describeMessages(page.messages), expected);
  assert.deepEqual(describeMessages(await getJson(`/ag/${agent.threadId}/messages`)), expected);
  assert.deepEqual(getOutcome(page), getOutcome(agent));
  page.url = `${url}/ag`;
  return page;
}

test("reasoning, text, media, sources and usage", async () => {
  const agent = createAgent();
  const image = { type: "image", source: { type: "data", value: "cG5n", mimeType: "image/png" } };
  await ask(agent, [{ type: "text", text: "think" }, image]);
  assert.deepEqual(describeMessages(agent.messages).slice(1), [["reasoning", "Hmm"], ["assistant", "Blue"]]);
  const custom = agent.events.filter((event) => event.type === "CUSTOM").map((event) => event.value);
  assert.deepEqual(custom, [image, { url: "https://example.com/sky", title: "Sky" }]);
  assert.equal(agent.events.at(-1).usage[0].totalTokens, 7);
  await assertReloadIsEqual(agent);
});

test("a reload during a tool follows the run", async () => {
  const agent = createAgent();
  const page = createReloadedAgent(agent);
  const asked = ask(agent, "search");
  await waitUntil(() => hasEvent(agent, "ACTIVITY_SNAPSHOT"));
  const resumed = page.runAgent();
  await waitUntil(() => hasEvent(page, "ACTIVITY_SNAPSHOT"));
  await post("/release");
  await Promise.all([asked, resumed]);
  assert.deepEqual(describeMessages(page.messages), [
    ["user", "search"],
    ["assistant", "Searching", '{"topic": "sky"}'],
    ["tool", "found"],
    ["assistant", "Result: found"],
  ]);
  await assertReloadIsEqual(agent);
});

test("an interrupt survives a reload, and so does the run that resumes it", async () => {
  const first = createAgent();
  await ask(first, "refund");
  const agent = await assertReloadIsEqual(first);
  const [{ id: interruptId }] = agent.pendingInterrupts;
  const approved = agent.runAgent({ resume: [{ interruptId, status: "resolved", payload: { approved: true } }] });
  await waitUntil(() => hasEvent(agent, "ACTIVITY_SNAPSHOT"));
  const page = createReloadedAgent(agent);
  const resumed = page.runAgent();
  await waitUntil(() => hasEvent(page, "ACTIVITY_SNAPSHOT"));
  await post("/release");
  await Promise.all([approved, resumed]);
  assert.equal(agent.messages.at(-1).content, "Result: refunded");
  assert.deepEqual(describeMessages(page.messages), describeMessages(agent.messages));
  await assertReloadIsEqual(agent);
});

test("a cancelled interrupt and a new question", async () => {
  const agent = createAgent();
  await ask(agent, "refund");
  await ask(agent, "other", { resume: [{ interruptId: agent.pendingInterrupts[0].id, status: "cancelled" }] });
  assert.equal(agent.messages.at(-1).content, "Echo: other");
  await assertReloadIsEqual(agent);
});

test("a frontend tool", async () => {
  const agent = createAgent();
  await ask(agent, "locate");
  assert.deepEqual(getOutcome(agent).pendingToolCallIds, ["c1"]);
  await assertReloadIsEqual(agent);
  agent.addMessage({ id: "result", role: "tool", toolCallId: "c1", content: "Oslo" });
  await agent.runAgent();
  assert.equal(agent.messages.at(-1).content, "Result: Oslo");
  await assertReloadIsEqual(agent);
});

test("calls with a reused id stay separate", async () => {
  let agent = createAgent();
  for (const content of ["Oslo", "Rome", "Bern"]) {
    await ask(agent, "locate");
    agent = await assertReloadIsEqual(agent);
    agent.addMessage({ id: content, role: "tool", toolCallId: getOutcome(agent).pendingToolCallIds[0], content });
    await agent.runAgent();
    assert.equal(agent.messages.at(-1).content, `Result: ${content}`);
  }
  await assertReloadIsEqual(agent);
  assert.equal(new Set(agent.messages.flatMap((m) => m.toolCalls ?? []).map((call) => call.id)).size, 3);
});

for (const [command, outcome, texts] of [
  ["stop", "cancelled", ["wait", "Partial"]],
  ["steer", "success", ["wait", "Partial", "shorter", "Echo: shorter"]],
]) {
  test(command, async () => {
    const agent = createAgent();
    const asked = ask(agent, "wait");
    await waitUntil(() => hasEvent(agent, "TEXT_MESSAGE_CONTENT"));
    await post(`/${command}/${agent.threadId}`);
    await asked;
    assert.deepEqual([getOutcome(agent).type, agent.messages.map((m) => m.content)], [outcome, texts]);
    await assertReloadIsEqual(agent);
  });
}

test("a reset discards only the failed request's text", async () => {
  const agent = createAgent();
  await ask(agent, "one");
  await ask(agent, "recover");
  assert.deepEqual(agent.messages.map((m) => m.content), ["one", "Echo: one", "recover", "Recovered"]);
});

test("a truncated call is not left for the frontend", async () => {
  const agent = createAgent();
  await ask(agent, "truncate");
  assert.deepEqual([getOutcome(agent), agent.messages.at(-1).metadata], [{ type: "success" }, { isError: true }]);
});

test("a failure", async () => {
  const agent = createAgent();
  await ask(agent, "fail");
  const { type, code, message } = agent.events.at(-1);
  assert.deepEqual([type, code, message], ["RUN_ERROR", "model_error", "The model failed to answer."]);
});
