// Reads each stream of tests/web/test_recorded_streams.py with both clients, and prints what they build.
import { HttpAgent } from "@ag-ui/client";
import { Chat } from "@ai-sdk/react";
import { DefaultChatTransport, validateUIMessages } from "ai";
import { url } from "./support.js";

console.warn = (...message) => {
  throw new Error(message.join(" "));
};

const joinText = (items, key) => items.map((item) => item[key] ?? "").join("");

async function readWithAiSdk(index) {
  const chat = new Chat({ transport: new DefaultChatTransport({ api: `${url}/ai/${index}` }) });
  await chat.sendMessage({ text: "Hi" });
  if (chat.error) return { error: chat.error.message };
  await validateUIMessages({ messages: chat.messages });
  const parts = chat.messages[1]?.parts ?? [];
  const select = (type) => parts.filter((part) => part.type === type);
  return {
    text: joinText(select("text"), "text"),
    reasoning: joinText(select("reasoning"), "text"),
    calls: parts.filter((part) => part.state === "input-available").map((part) => [part.type.slice(5), part.input]),
    total_tokens: chat.lastMessage.metadata?.usage?.totalTokens ?? null,
  };
}

async function readWithAgUi(index) {
  const agent = new HttpAgent({ url: `${url}/ag/${index}` });
  let lastEvent;
  agent.subscribe({ onEvent: ({ event }) => void (lastEvent = event) });
  await agent.runAgent();
  if (lastEvent.type === "RUN_ERROR") return { error: lastEvent.message };
  const select = (role) => agent.messages.filter((message) => message.role === role);
  const calls = select("assistant").flatMap((message) => message.toolCalls ?? []);
  return {
    text: joinText(select("assistant"), "content"),
    reasoning: joinText(select("reasoning"), "content"),
    calls: calls
      .filter((call) => lastEvent.outcome.pendingToolCallIds?.includes(call.id))
      .map((call) => [call.function.name, JSON.parse(call.function.arguments) ?? {}]),
    total_tokens: lastEvent.usage?.[0].totalTokens ?? null,
  };
}

for (let index = 0; index < Number(process.argv[2]); index++) {
  const results = [readWithAiSdk, readWithAgUi].map((read) => read(index).catch((error) => ({ error: String(error) })));
  console.log(JSON.stringify(await Promise.all(results)));
}
