// The view that shows how to point a client at this server.
import { clients } from "./clients.js";
import { byId, codeBlock, h, patch } from "./dom.js";
import { settings } from "./settings.js";

const fillKey = byId("fill-key", HTMLInputElement);

/** @type {import("./api.js").Health} */
let health = {};
let chosen = 0;

/** @param {import("./api.js").Health} [now] */
export function showConnect(now = health) {
    health = now;
    const { model, max_context: context, api_key: locked = false } = health;
    byId("fill-key-label").hidden = !locked || !settings.key;
    if (!model || !context) return patch(byId("client"), h("p", { class: "note" }, "Waiting for the server."));

    const key = !locked ? "none" : (fillKey.checked && settings.key.trim()) || "YOUR_KEY";
    const all = clients({ root: new URL(".", location.href), model, context, key, locked, images: !!health.images });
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
