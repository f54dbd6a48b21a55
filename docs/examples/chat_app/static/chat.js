/** The server has all the state. The page displays the stored turns, and then replays the latest run. */

import { addElement, addFooter, addMessage, addTurn, log, updateAnswer } from "./view.js";

const RECONNECT_DELAY_MILLISECONDS = 1000;
const SENDING_NOTICE_DELAY_MILLISECONDS = 500;
const LOADING_NOTICE = "Loading the model. The first start also downloads it, which can take minutes.";
const findElement = (selector) => document.querySelector(selector);
const [input, form, stopButton, notice] = ["textarea", "form", "#stop", "#notice"].map(findElement);
const otherTabs = new BroadcastChannel("conversation");
let displayedRunId, eventSource, reconnectTimer, unconfirmedMessage;
let requestQueue = Promise.resolve();

/** Runs `task` after the earlier ones, so that messages keep their order and no response is stale. */
function enqueueTask(task) {
  requestQueue = requestQueue.then(task).catch(showError);
}

function showError(error) {
  notice.textContent = error.message;
}

async function sendRequest(method, path, options) {
  const response = await fetch(path, { method, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function loadConversation() {
  let conversation;
  try {
    conversation = await (await sendRequest("GET", "conversation")).json();
  } catch {
    return scheduleReconnect();
  }
  const { turns, run, is_model_loading } = conversation;
  notice.textContent = "";
  if (run && run.id === displayedRunId) return;
  closeRun();
  displayedRunId = run?.id;
  log.replaceChildren();
  turns.forEach(addTurn);
  if (run) followRun(run, is_model_loading);
}

function scheduleReconnect() {
  notice.textContent = "The connection was lost. Reconnecting…";
  clearTimeout(reconnectTimer);
  reconnectTimer = setTimeout(enqueueTask, RECONNECT_DELAY_MILLISECONDS, loadConversation);
}

function followRun({ id, status, question }, isModelLoading) {
  let answer, ending, usage;
  const questions = [];
  const addQuestion = (text) => {
    if (answer) answer.ariaBusy = "false";
    questions.push(text);
    addMessage({ role: "user", text });
    answer = Object.assign(addMessage({ role: "assistant" }), { ariaBusy: "true" });
    if (isModelLoading) addElement(answer, "p", "loading", LOADING_NOTICE);
  };
  const endAnswer = () => {
    closeRun();
    answer.ariaBusy = "false";
    addFooter(answer, ending, usage);
  };
  addQuestion(question);
  stopButton.hidden = status !== "running";

  eventSource = new EventSource(`runs/${id}`);
  const addListener = (name, handle) => eventSource.addEventListener(name, ({ data }) => handle(data && JSON.parse(data)));
  addListener("item", (item) => {
    if (item.role === "user") return addQuestion(item.text);
    if (item.html || item.open_html) isModelLoading = false;
    updateAnswer(answer, item);
  });
  addListener("finish", (finish) => (ending = finish.reason));
  addListener("usage", (total) => (usage = total));
  addListener("done", endAnswer);
  addListener("error", (error) => {
    // An error without data is the connection's, and a run can outlast a response that a shutdown has ended.
    if (!error || (error.code === "shutting_down" && status === "running")) {
      eventSource.close();
      displayedRunId = undefined;
      return scheduleReconnect();
    }
    ending = "failed";
    endAnswer();
    addElement(answer, "p", "error", error.message).role = "alert";
    const message = { ...createMessage(questions.join("\n\n")), retriedRunId: id };
    addElement(answer, "button", "retry", "Retry").onclick = () => enqueueTask(() => sendMessage(message));
    enqueueTask(loadConversation); // The server then stores the failed turn, before its log expires.
  });
}

function closeRun() {
  eventSource?.close();
  stopButton.hidden = true;
}

/** A resent message keeps its id, because the server may have received it although the request failed. */
function createMessage(text) {
  return text === unconfirmedMessage?.text ? unconfirmedMessage : { id: crypto.randomUUID(), text };
}

async function sendMessage(message) {
  // After a crash, the server waits for the interrupted run's lease to expire.
  const noticeTimer = setTimeout(() => (notice.textContent = "Sending…"), SENDING_NOTICE_DELAY_MILLISECONDS);
  try {
    const path = message.retriedRunId ? `messages?retries=${message.retriedRunId}` : "messages";
    await sendRequest("POST", path, { body: message.text, headers: { "idempotency-key": message.id } });
  } catch (error) {
    unconfirmedMessage = message;
    setInput([message.text, input.value].filter(Boolean).join("\n"));
    throw error;
  } finally {
    clearTimeout(noticeTimer);
  }
  unconfirmedMessage = undefined;
  await synchronizeTabs();
  findElement("main").scrollTop = 0; // Scrolls to the bottom, because the layout is column-reverse.
}

function synchronizeTabs() {
  otherTabs.postMessage("changed");
  return loadConversation();
}

function setInput(text) {
  input.value = text;
  input.dispatchEvent(new Event("input"));
  input.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!input.value.trim()) return;
  const message = createMessage(input.value);
  enqueueTask(() => sendMessage(message));
  setInput("");
});
input.addEventListener("input", () => (findElement("#send").disabled = !input.value.trim()));
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stopButton.addEventListener("click", () => {
  enqueueTask(() => sendRequest("POST", "stop"));
  input.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) stopButton.click();
});
findElement("#clear").addEventListener("click", () => {
  enqueueTask(() => sendRequest("DELETE", "conversation").then(synchronizeTabs));
  input.focus();
});
otherTabs.addEventListener("message", () => enqueueTask(loadConversation));
document.addEventListener("visibilitychange", () => document.hidden || enqueueTask(loadConversation));
enqueueTask(loadConversation);
