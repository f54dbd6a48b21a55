// `Chat` is the object behind `useChat`. The service is tests/support/front_end_app.py.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Chat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasApprovals,
  lastAssistantMessageIsCompleteWithToolCalls as hasToolResults,
  validateUIMessages,
} from "ai";
import { getJson, post, url, waitUntil } from "./support.js";

async function openPage(id = crypto.randomUUID()) {
  const messages = await getJson(`/ai/${id}/messages`);
  if (messages.length) await validateUIMessages({ messages });
  const chat = new Chat({
    id,
    messages,
    transport: new DefaultChatTransport({ api: `${url}/ai` }),
    sendAutomaticallyWhen: (options) => hasApprovals(options) || hasToolResults(options),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName !== "locate") return;
      chat.locateCount++;
      chat.addToolOutput({ tool: toolName, toolCallId, output: { city: "Oslo" } });
    },
  });
  chat.locateCount = 0;
  return chat;
}

function describePart(part) {
  if (part.toolCallId) return `${part.type}:${part.state}`;
  return part.type === "text" ? part.text : part.type;
}

const getParts = (message) => message.parts.filter((part) => part.type !== "step-start").map(describePart);
const describeChat = (chat) => chat.messages.map((m) => [m.id, m.metadata?.status, ...getParts(m).sort()]);
const getToolPart = (chat) => chat.lastMessage?.parts.find((part) => part.toolCallId);
const waitForStatus = (chat, status) =>
  waitUntil(() => chat.error || (chat.status === "ready" && chat.lastMessage.metadata?.status === status));

async function assertReloadIsEqual(chat) {
  assert.ifError(chat.error);
  const page = await openPage(chat.id);
  assert.deepEqual(describeChat(page), describeChat(chat));
  await page.resumeStream();
  assert.ifError(page.error);
  assert.deepEqual(describeChat(page), describeChat(chat));
  assert.equal(page.locateCount, 0);
  return page;
}

test("an empty chat has nothing to resume", async () => {
  const chat = await openPage();
  await chat.resumeStream();
  assert.deepEqual([chat.status, chat.messages], ["ready", []]);
});

test("reasoning, text, files, sources and usage", async () => {
  const chat = await openPage();
  const files = [{ type: "file", mediaType: "image/png", url: "data:image/png;base64,cG5n" }];
  await chat.sendMessage({ text: "think", files });
  assert.deepEqual(getParts(chat.lastMessage), ["reasoning", "Blue", "file", "source-url"]);
  assert.equal(chat.lastMessage.metadata.usage.totalTokens, 7);
  await assertReloadIsEqual(chat);
});

test("a reload during a tool shows the question, the progress and the whole answer", async () => {
  const chat = await openPage();
  const sent = chat.sendMessage({ text: "search" });
  await waitUntil(() => getToolPart(chat)?.preliminary);
  const page = await openPage(chat.id);
  const resumed = page.resumeStream();
  await waitUntil(() => getToolPart(page)?.output?.percent === 50);
  await post("/release");
  await Promise.all([sent, resumed]);
  assert.deepEqual(getParts(page.lastMessage), ["Searching", "tool-search:output-available", "Result: found"]);
  assert.deepEqual(getToolPart(page).input, { topic: "sky" });
  assert.deepEqual(describeChat(page), describeChat(chat));
  await assertReloadIsEqual(chat);
});

test("a run that ends between the history and the resume request is shown", async () => {
  const chat = await openPage();
  const sent = chat.sendMessage({ text: "search" });
  await waitUntil(() => getToolPart(chat)?.preliminary);
  const page = await openPage(chat.id);
  await post("/release");
  await sent;
  await page.resumeStream();
  assert.deepEqual(describeChat(page), describeChat(chat));
});

test("an approval survives a reload, and so does the run that continues it", async () => {
  const first = await openPage();
  await first.sendMessage({ text: "refund" });
  const chat = await assertReloadIsEqual(first);
  await chat.addToolApprovalResponse({ id: getToolPart(chat).approval.id, approved: true });
  await waitUntil(() => getToolPart(chat).preliminary);
  const page = await openPage(chat.id);
  const resumed = page.resumeStream();
  await waitUntil(() => getToolPart(page)?.preliminary);
  await post("/release");
  await Promise.all([resumed, waitForStatus(chat, "completed")]);
  assert.deepEqual(getParts(page.lastMessage), ["tool-refund:output-available", "Result: refunded"]);
  assert.deepEqual(describeChat(page), describeChat(chat));
  await assertReloadIsEqual(chat);

  await first.addToolApprovalResponse({ id: getToolPart(first).approval.id, approved: true });
  await waitUntil(() => first.error);
  assert.deepEqual([first.error.statusCode, first.error.message], [409, "messages[-1].parts: no such call is pending"]);
});

test("a denial and a client tool in one round", async () => {
  const chat = await openPage();
  await chat.sendMessage({ text: "both" });
  await chat.addToolApprovalResponse({ id: getToolPart(chat).approval.id, approved: false, reason: "No" });
  await waitForStatus(chat, "completed");
  assert.deepEqual(getParts(chat.lastMessage).slice(0, 2), ["tool-refund:output-denied", "tool-locate:output-available"]);
  await assertReloadIsEqual(chat);
});

test("a client tool runs once", async () => {
  const chat = await openPage();
  await chat.sendMessage({ text: "locate" });
  await waitForStatus(chat, "completed");
  assert.deepEqual([getParts(chat.lastMessage).at(-1), chat.locateCount], ['Result: {"city":"Oslo"}', 1]);
  await assertReloadIsEqual(chat);
});

for (const [text, expected] of [
  ["wait", ["Partial"]],
  ["search", ["Searching", "tool-search:output-error"]],
]) {
  test(`a stop of "${text}" is marked, and submits nothing`, async () => {
    const chat = await openPage();
    const sent = chat.sendMessage({ text });
    await waitUntil(() => (text === "wait" ? chat.lastMessage?.parts[1]?.text : getToolPart(chat)?.preliminary));
    await post(`/stop/${chat.id}`);
    await sent;
    assert.deepEqual([chat.lastMessage.metadata.status, ...getParts(chat.lastMessage)], ["stopped", ...expected]);
    await assertReloadIsEqual(chat);
  });
}

test("steering is a part of the answer", async () => {
  const chat = await openPage();
  const sent = chat.sendMessage({ text: "wait" });
  await waitUntil(() => chat.lastMessage?.parts[1]?.text);
  await post(`/steer/${chat.id}`);
  await sent;
  assert.deepEqual(getParts(chat.lastMessage), ["Partial", "steering-message", "Echo: shorter"]);
  await assertReloadIsEqual(chat);
});

test("a reset discards the failed request's text", async () => {
  const chat = await openPage();
  await chat.sendMessage({ text: "recover" });
  assert.deepEqual(getParts(chat.lastMessage), ["Recovered"]);
  await assertReloadIsEqual(chat);
});

test("a truncated call ends as an error, and submits nothing", async () => {
  const chat = await openPage();
  await chat.sendMessage({ text: "truncate" });
  assert.deepEqual([chat.error, ...getParts(chat.lastMessage)], [undefined, "tool-search:output-error"]);
});

test("a failure is shown again after a reload", async () => {
  const chat = await openPage();
  await chat.sendMessage({ text: "fail" });
  const page = await openPage(chat.id);
  await page.resumeStream();
  for (const { error, lastMessage } of [chat, page]) {
    assert.deepEqual([error.message, lastMessage.metadata.status], ["The model failed to answer.", "failed"]);
  }
  assert.deepEqual(describeChat(page), describeChat(chat));
});

test("regenerate and edit replace turns", async () => {
  const chat = await openPage();
  for (const text of ["one", "two", "three"]) await chat.sendMessage({ text });
  await chat.regenerate();
  const page = await assertReloadIsEqual(chat);
  await page.sendMessage({ text: "edited", messageId: page.messages[2].id });
  assert.deepEqual(page.messages.flatMap(getParts), ["one", "Echo: one", "edited", "Echo: edited"]);
  await assertReloadIsEqual(page);
});
