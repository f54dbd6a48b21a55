import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, getToolName, isToolUIPart, lastAssistantMessageIsCompleteWithApprovalResponses } from "ai";
import { createRoot } from "react-dom/client";

const RECONNECT_DELAY_MILLISECONDS = 1000;
const STATUS_LABELS = { stopped: "Stopped", failed: "Incomplete", unfinished: "Incomplete" };

/** Treats a proxy's gateway error as a lost connection. The service's own errors forbid a retry. */
async function fetchThroughProxy(url, options) {
  const response = await fetch(url, options);
  const isUnavailable = [502, 503, 504].includes(response.status) && response.headers.get("x-should-retry") !== "false";
  if (isUnavailable) throw new TypeError("The server is unavailable.");
  return response;
}

const transport = new DefaultChatTransport({ fetch: fetchThroughProxy });

function Chat({ id, history }) {
  const chat = useChat({
    id,
    transport,
    messages: history,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    // A TypeError is a lost connection, as in a deploy.
    onError: (error) => error instanceof TypeError && setTimeout(resumeAnswer, RECONNECT_DELAY_MILLISECONDS),
  });
  const isRunning = chat.status === "submitted" || chat.status === "streaming";
  const postCommand = (name, body) =>
    fetch(`/api/chat/${id}/${name}`, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify(body),
    }).catch(() => Response.error());

  function resumeAnswer() {
    const lastMessage = chat.messages.at(-1);
    if (lastMessage?.role !== "user") return chat.resumeStream();
    // The question may not have arrived. If it has, its id selects the run that it started.
    chat.setMessages(chat.messages.slice(0, -1));
    chat.sendMessage(lastMessage);
  }

  async function submitMessage(form) {
    const text = form.get("text");
    const isSteered = isRunning && (await postCommand("steer", { text })).ok;
    if (!isSteered) chat.sendMessage({ text });
  }

  return (
    <>
      {chat.messages.map(({ id, role, parts, metadata }) => (
        <article key={id}>
          {parts.map((part, index) => (
            <Part key={index} role={role} part={part} respond={chat.addToolApprovalResponse} />
          ))}
          {STATUS_LABELS[metadata?.status] && <p className="status">{STATUS_LABELS[metadata.status]}</p>}
        </article>
      ))}
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <form action={submitMessage}>
        <input name="text" aria-label="Message" autoComplete="off" autoFocus required />
        <button>Send</button>
        {/* `chat.stop` would only close this page's connection. */}
        {isRunning && <button type="button" onClick={() => postCommand("stop")}>Stop</button>}
      </form>
    </>
  );
}

function Part({ role, part, respond }) {
  if (part.type === "text") return <p className={`text ${role}`}>{part.text}</p>;
  if (part.type === "steering-message") return <p className="text user">{part.parts[0].text}</p>;
  if (!isToolUIPart(part)) return null;
  const createButton = (label, approved) => (
    <button onClick={() => respond({ id: part.approval.id, approved })}>{label}</button>
  );
  return (
    <p className="tool">
      {getToolName(part)} {JSON.stringify(part.input)}: {part.output ?? part.errorText ?? part.state}{" "}
      {part.state === "approval-requested" && <>{createButton("Approve", true)} {createButton("Deny", false)}</>}
    </p>
  );
}

const id = new URLSearchParams(location.search).get("chat") ?? crypto.randomUUID();
window.history.replaceState(null, "", `?chat=${id}`);
await fetch("/api/session", { method: "POST" });
const history = await (await fetch(`/api/chat/${id}/messages`)).json();
createRoot(document.querySelector("main")).render(<Chat id={id} history={history} />);
