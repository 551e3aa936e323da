// The images and text files attached to the next message: chosen, pasted or dropped.
import { announce, byId, h, iconButton, toast } from "./dom.js";
import { fileLabel, readTextFile } from "./files.js";
import { fromFile, thumbnail } from "./pictures.js";

/** @typedef {string | import("./files.js").TextFile} Attachment an image is a data URL */

const tray = byId("tray");

/** @type {Map<Element, Attachment>} */
const waiting = new Map();
let loading = 0; // files
let takesPictures = false;
let changed = () => {};

export function hasAttachments() {
    return waiting.size > 0;
}

export function isLoading() {
    return loading > 0;
}

/** Empties the tray. */
export function takeAttachments() {
    const all = [...waiting.values()];
    waiting.clear();
    tray.replaceChildren();
    return {
        pictures: all.flatMap((each) => (typeof each === "string" ? [each] : [])),
        files: all.flatMap((each) => (typeof each === "string" ? [] : [each])),
    };
}

/** @param {boolean} allowed */
export function allowPictures(allowed) {
    takesPictures = allowed;
}

/** @param {Attachment} attachment */
function show(attachment) {
    const isImage = typeof attachment === "string";
    const name = isImage ? "image" : attachment.name;
    const remove = () => {
        waiting.delete(item);
        item.remove();
        byId("prompt").focus();
        changed();
    };
    /** @type {HTMLElement} */
    const item = h("li", { class: !isImage && "file" }, isImage ? thumbnail(attachment) : fileLabel(attachment),
        iconButton("close", `Remove ${name}`, remove));
    waiting.set(tray.appendChild(item), attachment);
    announce(`Added ${name}`);
}

/**
 * Throws an error whose message is for the user. An SVG is source code.
 * @param {File} file
 * @returns {Promise<Attachment>}
 */
async function read(file) {
    if (!file.type.startsWith("image/") || file.type === "image/svg+xml") return readTextFile(file);
    if (!takesPictures) throw new Error(`${file.name} is an image, and this server reads only text.`);
    return fromFile(file).catch(() => Promise.reject(new Error(`${file.name} is not an image that this browser can read.`)));
}

/** @param {File[]} files */
async function add(files) {
    loading++;
    changed();
    /** @type {string[]} */
    const problems = [];
    for (const file of files) await read(file).then(show, (error) => problems.push(error.message));
    if (problems.length) toast(problems.join(" "), { seconds: 8 * problems.length });
    loading--;
    changed();
}

/** @param {() => void} onChange */
export function startTray(onChange) {
    changed = onChange;
    const chooser = byId("attach-file", HTMLInputElement);
    byId("attach").addEventListener("click", () => chooser.click());
    chooser.addEventListener("change", () => {
        add([...(chooser.files ?? [])]);
        chooser.value = "";
    });
    // Office programs put an image of the copied text beside it.
    byId("prompt").addEventListener("paste", (event) => {
        const data = event.clipboardData;
        if (!data?.files.length || (data.types.includes("text/html") && data.getData("text/plain").trim())) return;
        event.preventDefault();
        add([...data.files]);
    });
    // Anywhere on the page, or the browser would open the file in its place.
    addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => {
        if (!event.dataTransfer?.files.length) return;
        event.preventDefault();
        if (byId("chat").hidden) byId("to-chat").click();
        add([...event.dataTransfer.files]);
    });
}
