// The user's settings. A field of the page with a `data-setting` attribute shows one, and changes it at once.
import { toast } from "./dom.js";
import { parse, storage, write } from "./store.js";

const KEY = "moraine.settings";
const VERSION = 1;

/** Each is its field's text; an empty number leaves the choice to the server. */
export const settings = { system: "", effort: "xhigh", temperature: "", maxTokens: "", key: "", theme: "auto" };

const fields = /** @type {NodeListOf<HTMLInputElement>} */ (document.querySelectorAll("[data-setting]"));

/** @param {HTMLElement} field */
function nameOf(field) {
    return /** @type {keyof settings} */ (field.dataset.setting);
}

/** Takes in the stored settings that their fields accept. Returns what is stored, unless it is of this version. */
function load() {
    const text = storage()?.getItem(KEY) ?? null;
    const stored = parse(text);
    for (const field of fields) {
        const name = nameOf(field);
        const value = stored?.version === VERSION ? stored[name] : undefined;
        field.value = typeof value === "string" ? value : settings[name];
        if (field.validity.valid) settings[name] = field.value;
        else field.value = settings[name];
    }
    return stored?.version === VERSION ? null : text;
}

/** @param {(name?: keyof settings) => void} changed */
export function startSettings(changed) {
    let otherVersion = load();
    for (const field of fields)
        field.addEventListener("change", () => {
            if (!field.reportValidity()) return;
            settings[nameOf(field)] = field.value;
            if (otherVersion !== null && write(`${KEY}.unreadable`, otherVersion)) otherVersion = null;
            if (otherVersion !== null || !write(KEY, { version: VERSION, ...settings }))
                toast("The browser's storage is full or off, so this setting lasts only until the page is closed.");
            changed(nameOf(field));
        });
    addEventListener("storage", (event) => {
        if (event.key !== KEY) return;
        otherVersion = load();
        changed();
    });
    changed();
}
