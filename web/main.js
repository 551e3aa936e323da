// Ties the views together: which one is shown, and what the server is doing.
import { fetchExperts, fetchServer, setLoaded } from "./api.js";
import { chatAddress, isGenerating, openChat, showServerInChat, startChat } from "./chat.js";
import { showConnect, startConnect } from "./connect.js";
import { byId, h, patch, toast } from "./dom.js";
import { rate } from "./format.js";
import { drawMap, showMap, startMap } from "./map.js";
import { recordRates, showMonitor } from "./monitor.js";
import { settings, startSettings } from "./settings.js";

/** @typedef {import("./api.js").Server} Server */

const POLL_MS = 1000;
const IDLE_POLLS = 3; // the chat alone, with nothing going on, asks only every third time
const VIEWS = ["chat", "monitor", "connect"];
const STATES = {
    ready: "Ready", loading: "Loading", draining: "Stopping", failed: "Failed", stalled: "Stalled",
    unloaded: "Unloaded", locked: "Locked", offline: "Offline",
};

const dialog = byId("settings", HTMLDialogElement);
const unloadButton = byId("unload", HTMLButtonElement);

/** @type {Server | null} */
let server = null;
let view = VIEWS[0];
let polls = 0;
let unloading = false;

/** @param {boolean} loaded */
async function load(loaded) {
    unloading = !loaded;
    if (server) showServer(server);
    await setLoaded(loaded).catch((error) => toast(error.message));
    unloading = false;
    await poll();
}

/** @param {Server} now @returns {import("./dom.js").Child[]} */
function notice({ state, health, status }) {
    const loading = status?.loading ?? health.loading;
    const say = (/** @type {string} */ what, /** @type {string} */ detail) => h("p", {}, h("b", {}, what), " ", detail);
    const click = () => (dialog.showModal(), byId("key").focus());
    switch (state === "unloaded" && loading ? "loading" : state) {
        case "ready":
            return unloading ? [say("Unloading the model.", "Answers that have begun finish first.")] : [];
        case "unloaded":
            return [
                say("The model is unloaded, and the GPU is free.", "The next message loads it."),
                h("button", { type: "button", id: "load", click: () => load(true) }, "Load now"),
            ];
        case "loading":
            return [
                say("Loading the model", loading?.stage ? `(${loading.stage})` : ""),
                h("progress", { "aria-label": "Loading", value: loading?.total ? loading.done / loading.total : null }),
            ];
        case "locked":
            return [
                say(settings.key ? "The server refuses this key." : "This server needs its key.",
                    "It is the one given to --api-key."),
                h("button", { type: "button", click }, "Enter the key"),
            ];
        case "offline":
            return [say("The server does not answer.", "The page keeps trying, and your chats are safe.")];
        case "draining":
            return [say("The server is stopping.", "It finishes the answers that it has begun.")];
        case "failed":
        case "stalled":
            return [say(`The engine has ${state}.`, "The server's log has the cause. Your chats are safe.")];
        default:
            return [];
    }
}

/** @param {Server} now */
function showServer(now) {
    const { state, status, health } = now;
    const busy = state === "ready" && !!status?.running;
    const speed = status?.rates.predicted_per_second;
    byId("status").dataset.state = busy ? "busy" : state;
    patch(byId("status"), h("b", { dir: "auto" }, health.model),
        h("span", {}, !busy ? STATES[state] : speed ? `${rate(speed)} tokens/s` : "Prefill"));
    unloadButton.disabled = state !== "ready" || unloading;
    patch(byId("notice"), notice(now));
    showServerInChat(now);
    showConnect(health);
    if (status?.memory) recordRates(status);
    if (view === "monitor") showMonitor(status);
}

async function poll() {
    const turn = ++polls;
    const [now, layers] = await Promise.all([
        fetchServer(server),
        view === "monitor" && server?.status?.memory ? fetchExperts() : null,
    ]);
    if (turn !== polls) return; // a later one has overtaken it
    showServer((server = now));
    if (layers?.length) showMap(layers);
}

async function keepPolling() {
    for (let tick = 0; ; tick++) {
        const settled = server?.state === "ready" || (server?.state === "unloaded" && !server.status?.loading);
        const idle = view === "chat" && settled && !server?.status?.running && !isGenerating();
        if (!server || (!document.hidden && (!idle || tick % IDLE_POLLS === 0))) await poll().catch(reportError);
        await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
}

function route() {
    const [name, id] = location.hash.slice(1).split("/");
    view = VIEWS.includes(name) ? name : VIEWS[0];
    document.body.dataset.view = view;
    for (const each of VIEWS) {
        byId(each).hidden = each !== view;
        byId(`to-${each}`).setAttribute("aria-current", each === view ? "page" : "false");
    }
    if (view === "chat") openChat(id);
    if (view === "chat" && !id && !matchMedia("(pointer: coarse)").matches) byId("prompt").focus();
    if (view === "monitor" && server) poll();
}

startSettings((name) => {
    document.documentElement.dataset.theme = settings.theme;
    drawMap();
    if (name === "key") poll();
});
startChat();
startMap();
startConnect();
unloadButton.addEventListener("click", () => load(false));
byId("open-settings").addEventListener("click", () => dialog.showModal());
byId("to-chat").addEventListener("click", () => byId("to-chat").setAttribute("href", chatAddress()));
addEventListener("hashchange", route);
route();
keepPolling();
