// The images attached to the next message: chosen, pasted or dropped.
import { announce, byId, h, iconButton, toast } from "./dom.js";
import { fromFile, thumbnail } from "./pictures.js";

const tray = byId("tray");
const button = byId("attach");

/** @type {Map<Element, string>} */
const waiting = new Map();
let loading = 0; // files
let changed = () => {};

export function hasPictures() {
    return waiting.size > 0;
}

export function isLoading() {
    return loading > 0;
}

/** Empties the tray. */
export function takePictures() {
    const urls = [...waiting.values()];
    waiting.clear();
    tray.replaceChildren();
    return urls;
}

/** @param {boolean} allowed */
export function allowPictures(allowed) {
    button.hidden = !allowed;
}

/** @param {string} url */
function show(url) {
    const remove = () => {
        waiting.delete(item);
        item.remove();
        byId("prompt").focus();
        changed();
    };
    /** @type {HTMLElement} */
    const item = h("li", {}, thumbnail(url), iconButton("close", "Remove image", remove));
    waiting.set(tray.appendChild(item), url);
    announce("Image added");
}

/** @param {File[]} files */
async function add(files) {
    if (button.hidden) return toast("This server reads only text.", { seconds: 8 });
    loading++;
    changed();
    for (const file of files)
        await fromFile(file).then(show, () => toast(`${file.name} is not an image that this browser can read.`, { seconds: 8 }));
    loading--;
    changed();
}

/** @param {HTMLElement} area where files may be pasted and dropped @param {() => void} onChange */
export function startTray(area, onChange) {
    changed = onChange;
    const chooser = byId("attach-file", HTMLInputElement);
    button.addEventListener("click", () => chooser.click());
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
    area.addEventListener("dragover", (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
    area.addEventListener("drop", (event) => {
        if (!event.dataTransfer?.files.length) return;
        event.preventDefault();
        add([...event.dataTransfer.files]);
    });
}
