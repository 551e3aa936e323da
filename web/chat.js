// The conversation: asking, streaming, stopping and branching. One answer is generated at a time.
import { complete } from "./api.js";
import { announce, byId, h, patch } from "./dom.js";
import { number, rate } from "./format.js";
import { showHistory, startHistory } from "./history.js";
import { Answer, fitHeight, question, sends } from "./message.js";
import * as store from "./store.js";
import { allowPictures, hasAttachments, isLoading, startTray, takeAttachments } from "./tray.js";

/** @typedef {import("./store.js").Chat} Chat */
/** @typedef {import("./store.js").Message} Message */
/** @typedef {{chat: Chat, answer: Answer, abort: AbortController, activity: string}} Generation */

const SAVE_MS = 5000;
const DRAFT_KEY = "moraine.draft";
const STARTERS = [
    "Explain how a glacier builds a moraine.",
    "Write a Python script that finds duplicate files.",
    "Compare TCP and QUIC in a table.",
];
const PICO_STARTERS = ["Tell me a story about a fox.", "What is 58 + 67?", "Count from 1 to 120."];

const view = byId("chat");
const scroller = byId("thread-scroller");
const thread = byId("thread");
const input = byId("prompt", HTMLTextAreaElement);
const sendButton = byId("send", HTMLButtonElement);
const stopButton = byId("stop");
const endButton = byId("to-end");

let chat = store.newChat();
/** @type {Generation | null} */
let running = null;
/** @type {import("./api.js").Server | null} */
let server = null;
let following = true; // whether the end of the thread is kept in view

/** The address of the open chat. */
export function chatAddress() {
    return store.chats.has(chat.id) ? `#chat/${chat.id}` : "#chat";
}

export function isGenerating() {
    return running !== null;
}

function mayAsk() {
    return !running && (server?.state === "ready" || server?.state === "unloaded");
}

function maySend() {
    return mayAsk() && !isLoading() && (hasAttachments() || !!input.value.trim());
}

function showControls() {
    sendButton.disabled = !maySend();
    sendButton.hidden = !!running;
    stopButton.hidden = !running;
    view.classList.toggle("waits", !mayAsk());
    view.classList.toggle("empty", chat.leaf < 0);
}

function follow() {
    if (following) scroller.scrollTop = scroller.scrollHeight;
}

/** @param {number} index @returns {import("./message.js").Actions} */
function actionsFor(index) {
    const { parent } = chat.messages[index];
    const siblings = store.replies(chat, parent);
    return {
        version: siblings.indexOf(index),
        versions: siblings.length,
        choose: (version) => choose(siblings[version]),
        resend: (content, pictures, files) => ask(content, parent, pictures, files),
        regenerate: () => mayAsk() && generate(parent),
    };
}

function showThread() {
    thread.replaceChildren(...store.branch(chat).map((index) => {
        const message = chat.messages[index];
        if (message.role === "user") return question(message, actionsFor(index));
        if (message === running?.answer.message) return running.answer.element;
        const answer = new Answer(message);
        answer.finish(actionsFor(index));
        return answer.element;
    }));
    showHistory(chat);
    showControls();
    follow();
}

/**
 * Shows another version of a message, and the latest that followed it.
 * @param {number} index
 */
function choose(index) {
    if (running) return;
    const label = document.activeElement?.getAttribute("aria-label");
    const depth = store.branch(chat, index).length - 1;
    for (let next = index; next >= 0; next = store.replies(chat, next).pop() ?? -1) chat.leaf = next;
    store.save(chat);
    following = false;
    showThread();
    [...thread.children[depth].querySelectorAll("button")].find((button) => button.title === label)?.focus();
}

/** @param {Message} message */
function add(message) {
    chat.leaf = chat.messages.push(message) - 1;
    chat.updated = Date.now();
}

/** @param {string} content @param {number} parent @param {string[]} [pictures] @param {Message["files"]} [files] */
function ask(content, parent, pictures = [], files = []) {
    if (!mayAsk()) return;
    add({ role: "user", parent, content, ...(pictures.length && { pictures }), ...(files.length && { files }) });
    generate(chat.leaf);
}

/**
 * Fills in the answer as it comes.
 * @param {Generation} job
 * @param {Message[]} conversation
 */
async function receive(job, conversation) {
    const { message } = job.answer;
    let [started, saved, drawing] = [0, performance.now(), false];
    const draw = () => {
        drawing = false;
        if (running !== job) return;
        job.answer.update(job.activity);
        follow();
    };
    for await (const chunk of complete(conversation, job.abort.signal)) {
        const { delta, finish_reason } = chunk.choices?.[0] ?? {};
        const progress = chunk.prompt_progress;
        const now = performance.now();
        if (progress) job.activity = `Prefill: ${number(progress.processed)} of ${number(progress.total)} tokens`;
        if (delta?.content || delta?.reasoning_content) {
            const speed = server?.status?.running === 1 && server.status.rates.predicted_per_second;
            job.activity = speed ? `${rate(speed)} tokens/s` : "Decoding";
            started ||= now;
        }
        if (delta?.reasoning_content) {
            message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
            message.thought = (now - started) / 1000;
        }
        message.content += delta?.content ?? "";
        message.finish = finish_reason ?? message.finish;
        message.timings = chunk.timings ?? message.timings;
        if (now - saved > SAVE_MS) {
            saved = now;
            store.save(job.chat);
        }
        if (!drawing) requestAnimationFrame(draw);
        drawing = true;
    }
}

/**
 * Has the model answer the message `parent`.
 * @param {number} parent
 */
async function generate(parent) {
    const conversation = store.branch(chat, parent).map((index) => chat.messages[index]);
    /** @type {Message} */
    const message = { role: "assistant", parent, content: "", finish: "stopped" }; // if the page is closed
    const job = { chat, answer: new Answer(message), abort: new AbortController(), activity: "Waiting" };
    add(message);
    store.save(chat);
    history.replaceState(null, "", chatAddress());
    running = job;
    following = true;
    job.answer.update(job.activity);
    showThread();
    if (!matchMedia("(pointer: coarse)").matches) input.focus();
    try {
        await receive(job, conversation);
    } catch (error) {
        if (!job.abort.signal.aborted)
            Object.assign(message, { finish: "error", error: /** @type {Error} */ (error).message });
    }
    job.abort.abort();
    running = null;
    if (store.chats.has(job.chat.id)) store.save(job.chat);
    if (job.chat === chat) job.answer.finish(actionsFor(chat.messages.indexOf(message)));
    const stopHadFocus = document.activeElement === stopButton;
    showControls();
    follow();
    if (stopHadFocus) input.focus();
    announce(message.error ?? (message.finish === "stopped" ? "Stopped" : "The answer is complete"));
}

/** @param {Event} event */
function submit(event) {
    event.preventDefault();
    if (!maySend()) return;
    const content = input.value;
    input.value = "";
    fitHeight(input);
    const { pictures, files } = takeAttachments();
    ask(content, chat.leaf, pictures.map(store.addPicture), files);
}

/**
 * Opens the chat with this id, or else a new one.
 * @param {string | undefined} id
 */
export function openChat(id) {
    const next = store.chats.get(id ?? "") ?? (chat.leaf < 0 ? chat : store.newChat());
    following ||= next !== chat;
    chat = next;
    showThread();
    fitHeight(input);
}

/** @param {import("./api.js").Server} now */
export function showServerInChat(now) {
    server = now;
    const { model, max_context } = now.health;
    allowPictures(!!now.health.images);
    const pico = now.status?.model.name === "pico";
    patch(byId("welcome-model"), pico
        ? "This is pico, the tiny test model. It counts, adds and tells short stories."
        : model && `${model}, with a context of ${number(max_context)} tokens.`);
    const click = (/** @type {Event} */ event) => ask(/** @type {Node} */ (event.target).textContent ?? "", -1);
    patch(byId("starters"), (pico ? PICO_STARTERS : STARTERS).map((text) =>
        h("button", { type: "button", class: "changes", click }, text)));
    showControls();
}

/** Keeps what is being typed across a reload of this tab. */
function keepDraft() {
    try {
        input.value ||= sessionStorage.getItem(DRAFT_KEY) ?? "";
        addEventListener("pagehide", () => sessionStorage.setItem(DRAFT_KEY, input.value));
    } catch {
        // The browser forbids storage.
    }
}

function watchScrolling() {
    let top = 0;
    scroller.addEventListener("scroll", () => {
        const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
        following = atEnd || (following && scroller.scrollTop >= top);
        top = scroller.scrollTop;
        endButton.hidden = following;
    });
    endButton.addEventListener("click", () => ((following = true), follow()));
    new ResizeObserver(follow).observe(scroller);
}

/** @param {StorageEvent} event */
function onStorageChange({ key, newValue }) {
    if (!key) return;
    if (running && key.endsWith(running.chat.id)) {
        if (store.parse(newValue)?.updated === running.chat.updated) return;
        // Both tabs have added to the chat, so this one goes on with a copy.
        running.chat.id = store.newChat().id;
        store.save(running.chat);
        if (!view.hidden) history.replaceState(null, "", chatAddress());
    }
    store.read(key);
    if (key.endsWith(chat.id)) openChat(chat.id);
    else showHistory(chat);
}

export function startChat() {
    store.readAll();
    store.sweepPictures();
    startTray(showControls);
    startHistory(() => chat, (removed) => removed === running?.chat && running.abort.abort());
    keepDraft();
    watchScrolling();
    byId("composer").addEventListener("submit", submit);
    input.addEventListener("keydown", (event) => sends(event) && submit(event));
    input.addEventListener("input", () => (fitHeight(input), showControls()));
    stopButton.addEventListener("click", () => running?.abort.abort());
    view.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort.abort());
    addEventListener("pagehide", () => running && store.save(running.chat));
    addEventListener("beforeunload", (event) => store.unsaved.size && event.preventDefault());
    addEventListener("storage", onStorageChange);
}
