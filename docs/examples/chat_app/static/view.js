/** Creates the elements of the conversation. */

const ENDING_LABELS = {
  stopped: "stopped",
  cancelled: "stopped",
  failed: "incomplete",
  unfinished: "incomplete",
  length: "truncated at the length limit",
  content_filter: "filtered",
};

export const log = document.querySelector("#log");

/** Inserts `text` as a text node, never as HTML. */
export function addElement(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(element);
}

/** Parses HTML from the server's Markdown renderer, which has escaped the model's own markup. */
function parseHtml(html) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of content.querySelectorAll("pre")) addElement(code, "button", "copy", "Copy");
  return content;
}

export function addMessage({ role, text, html }) {
  const message = addElement(log, "article", role);
  message.ariaLabel = role === "user" ? "You" : "Assistant";
  addElement(message, "div", "text", text).dir = "auto";
  if (role === "assistant") updateAnswer(message, { html: html ?? "" });
  return message;
}

/** Replaces the whole answer with `html`, or else appends `closed_html` and replaces the open blocks. */
export function updateAnswer(answer, { html, closed_html, open_html }) {
  const body = answer.firstChild;
  if (body.nextSibling?.matches(".loading")) body.nextSibling.remove();
  if (html != null) {
    body.replaceChildren();
    addElement(body, "div", "open");
  }
  body.lastChild.before(parseHtml(closed_html ?? ""));
  body.lastChild.replaceChildren(parseHtml(html ?? open_html));
}

/** Adds a line with the `usage`, if known, and the `ending` of an answer that is not complete. */
export function addFooter(answer, ending, usage) {
  const formatCount = (count, label) => count != null && `${usage.estimated ? "~" : ""}${count} ${label}`;
  const counts = [formatCount(usage?.prompt_tokens, "tokens in"), formatCount(usage?.completion_tokens, "out")];
  const text = [...counts, ENDING_LABELS[ending]].filter(Boolean).join(" · ");
  if (text) addElement(answer, "p", "usage", text);
}

export function addTurn({ messages, ending }) {
  const lastMessage = messages.map(addMessage).at(-1);
  addFooter(messages.at(-1).role === "user" ? addMessage({ role: "assistant" }) : lastMessage, ending);
}

log.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  await navigator.clipboard.writeText(target.previousSibling.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
