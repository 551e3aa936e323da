// Images, as data URLs. They are too large for localStorage, so a chat has only their ids, and IndexedDB the data.
import { h, toast } from "./dom.js";

const VERSION = 1;
const STORE = "pictures";
const DATA_URL = /^data:image\/(jpeg|png|webp);base64,[\w+/=]+$/;
// Every turn sends all of a chat's images again, so larger ones are scaled down first.
const MAX_BYTES = 1 << 20;
const MAX_PIXELS = 2048 * 2048;
const THUMBNAIL_PIXELS = 640 * 640;

/**
 * Those that this tab has used, which it still has if the browser stores nothing.
 * @type {Map<string, string>}
 */
const known = new Map();

/** @template Result @param {IDBRequest<Result>} request @returns {Promise<Result>} */
function outcome(request) {
    return new Promise((resolve, reject) => {
        request.onsuccess = () => resolve(request.result);
        request.onerror = () => reject(request.error);
    });
}

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @param {IDBTransactionMode} mode */
async function open(mode) {
    if (!database) {
        const request = indexedDB.open("moraine", VERSION);
        request.onupgradeneeded = () => request.result.createObjectStore(STORE);
        database = outcome(request);
    }
    return (await database).transaction(STORE, mode).objectStore(STORE);
}

/** @param {unknown} url @returns {url is string} */
export function isPicture(url) {
    return typeof url === "string" && DATA_URL.test(url);
}

/** @param {string} id @param {string} url */
export async function keep(id, url) {
    known.set(id, url);
    const complain = () => toast("An image is not saved, as the browser's storage is full or off. It stays in this tab.");
    try {
        const store = await open("readwrite");
        store.transaction.onabort = complain;
        store.put(url, id);
    } catch {
        complain();
    }
}

/** @param {string} id @returns {Promise<string | undefined>} */
export async function find(id) {
    const url = known.get(id) ?? (await open("readonly").then((store) => outcome(store.get(id))).catch(() => null));
    if (!isPicture(url)) return undefined;
    known.set(id, url);
    return url;
}

/**
 * Removes the stored images whose ids are nowhere in the text.
 * @param {() => string} text
 */
export async function sweep(text) {
    try {
        const store = await open("readwrite");
        const ids = await outcome(store.getAllKeys());
        const used = ids.length ? text() : "";
        for (const id of ids) if (!used.includes(`"${id}"`)) store.delete(id);
    } catch {
        // Then none is stored.
    }
}

/**
 * On white, as the model sees it.
 * @param {ImageBitmap} bitmap @param {number} pixels at most @param {HTMLCanvasElement} canvas
 */
function draw(bitmap, pixels, canvas) {
    const scale = Math.min(1, Math.sqrt(pixels / (bitmap.width * bitmap.height)));
    [canvas.width, canvas.height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
    context.fillRect(0, 0, canvas.width, canvas.height);
    context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    return canvas;
}

/**
 * Throws unless the browser can show the file.
 * @param {Blob} file
 */
export async function fromFile(file) {
    const bitmap = await createImageBitmap(file);
    if (file.size <= MAX_BYTES && bitmap.width * bitmap.height <= MAX_PIXELS) {
        const reader = new FileReader();
        await new Promise((resolve) => ((reader.onloadend = resolve), reader.readAsDataURL(file)));
        if (isPicture(reader.result)) return reader.result;
    }
    return draw(bitmap, MAX_PIXELS, h("canvas")).toDataURL("image/jpeg", 0.92);
}

/**
 * A canvas, because the page's policy lets no image load but the server's own.
 * @param {string | Promise<string | undefined>} source
 */
export function thumbnail(source) {
    const canvas = h("canvas", { role: "img", "aria-label": "Image", width: 0, height: 0 });
    Promise.resolve(source).then(async (url = "") => {
        const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (byte) => byte.charCodeAt(0));
        draw(await createImageBitmap(new Blob([bytes])), THUMBNAIL_PIXELS, canvas);
    }).catch(() => canvas.replaceWith(h("p", { class: "note" }, "This image is no longer stored.")));
    return canvas;
}
