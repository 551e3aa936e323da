// The view that shows how to point a client at this server.
import { fetchAgents } from "./api.js";
import { clients } from "./clients.js";
import { byId, codeBlock, h, patch } from "./dom.js";
import { settings } from "./settings.js";

const fillKey = byId("fill-key", HTMLInputElement);

/** @type {import("./api.js").Health} */
let health = {};
let chosen = 0;
/** @type {Awaited<ReturnType<typeof fetchAgents>>} */
let agents = null;

/** @param {import("./api.js").Health} [now] */
export async function showConnect(now = health) {
    health = now;
    agents ??= health.model ? await fetchAgents() : null;
    const { model, max_context: context, api_key: locked = false } = health;
    byId("fill-key-label").hidden = !locked || !settings.key;
    if (!model || !context || !agents) return patch(byId("client"), h("p", { class: "note" }, "Waiting for the server."));

    const key = !locked ? "none" : (fillKey.checked && settings.key.trim()) || "YOUR_KEY";
    const root = new URL(".", location.href);
    const all = clients({ root, model, context, key, locked, images: !!health.images }, agents);
    const { name, about, warning, blocks } = all[chosen];
    const picker = byId("clients");
    if (!picker.firstChild)
        patch(picker, all.map((client, i) => {
            const change = () => ((chosen = i), showConnect());
            return h("label", {}, h("input", { type: "radio", name: "client", checked: !i, change }), client.name);
        }));
    patch(byId("client"), h("h2", {}, name), h("p", {}, about), warning && h("p", { class: "warning" }, warning),
        blocks.map(([title, text]) => codeBlock(title, text)));
}

export function startConnect() {
    fillKey.addEventListener("change", () => showConnect());
}
