// Chats in the browser's storage, one to a key, so that a chat that is damaged or does not fit harms no other.
// What cannot be read, a later version's chats included, is never changed or removed.
//
// localStorage holds a Chat under `moraine.chat.ID`, and settings.js's values under `moraine.settings`; settings that
// could not be read are set aside under `moraine.settings.unreadable`. A message's `pictures` are keys of data URLs in
// IndexedDB: the store `pictures` of the database `moraine`. Each of these formats is version 1.
import { toast } from "./dom.js";
import * as pictures from "./pictures.js";

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {number} parent the index of the message that it follows, or -1
 * @property {string} content
 * @property {string[]} [pictures] the ids of the images that come before the content
 * @property {import("./files.js").TextFile[]} [files] the text files that come before it
 * @property {string} [reasoning]
 * @property {number} [thought] seconds
 * @property {string} [finish] the API's finish reason, "stopped" or "error"
 * @property {string} [error]
 * @property {import("./api.js").Timings} [timings]
 */
/**
 * The messages form a tree: editing and regenerating add a branch. `leaf` ends the one that is shown.
 * @typedef {{version: number, id: string, updated: number, messages: Message[], leaf: number}} Chat
 */

const VERSION = 1;
const PREFIX = "moraine.chat.";

/** @type {Map<string, Chat>} */
export const chats = new Map();
/**
 * The stored text that is no chat, by its key.
 * @type {Map<string, string>}
 */
export const unreadable = new Map();
/**
 * Chats that the storage would not take.
 * @type {Set<Chat>}
 */
export const unsaved = new Set();

/** @param {unknown} id */
function isId(id) {
    return typeof id === "string" && /^\w+$/.test(id);
}

/** @param {any} file */
function isFile(file) {
    return typeof file?.name === "string" && typeof file.text === "string";
}

/** @param {any} message @param {number} index */
function isMessage(message, index) {
    return ["user", "assistant"].includes(message?.role) && typeof message.content === "string" &&
        Number.isInteger(message.parent) && message.parent >= -1 && message.parent < index &&
        Array.isArray(message.pictures ?? []) && (message.pictures ?? []).every(isId) &&
        Array.isArray(message.files ?? []) && (message.files ?? []).every(isFile) &&
        [message.reasoning, message.finish, message.error].every((text) => typeof (text ?? "") === "string");
}

/** @param {any} chat @returns {chat is Chat} */
function isChat(chat) {
    return chat?.version === VERSION && isId(chat.id) &&
        Number.isFinite(chat.updated) && Array.isArray(chat.messages) && chat.messages.every(isMessage) &&
        Number.isInteger(chat.leaf) && chat.leaf in chat.messages;
}

/** @param {string | null} text */
export function parse(text) {
    try {
        return JSON.parse(text ?? "");
    } catch {
        return undefined;
    }
}

/** The storage, unless the browser forbids it. */
export function storage() {
    try {
        return localStorage;
    } catch {
        return null;
    }
}

/**
 * Returns whether it was stored.
 * @param {string} key
 * @param {unknown} value
 */
export function write(key, value) {
    try {
        localStorage.setItem(key, JSON.stringify(value));
        return true;
    } catch {
        return false;
    }
}

/**
 * Takes in what a key holds now.
 * @param {string} key
 */
export function read(key) {
    if (!key.startsWith(PREFIX)) return;
    const id = key.slice(PREFIX.length);
    const text = storage()?.getItem(key) ?? null;
    const chat = parse(text);
    if ([...unsaved].some((kept) => kept.id === id)) return;
    chats.delete(id);
    unreadable.delete(key);
    if (isChat(chat) && chat.id === id) chats.set(id, chat);
    else if (text !== null) unreadable.set(key, text);
}

export function readAll() {
    for (const key of Object.keys(storage() ?? {})) read(key);
}

function newId() {
    return [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
}

/**
 * Returns its id.
 * @param {string} url
 */
export function addPicture(url) {
    const id = newId();
    pictures.keep(id, url);
    return id;
}

/** Removes the images of deleted chats. */
export function sweepPictures() {
    pictures.sweep(() => [...Object.values(storage() ?? {}), JSON.stringify([...unsaved])].join());
}

/** @param {Chat[]} list */
function pictureIds(list) {
    return list.flatMap((chat) => chat.messages.flatMap((message) => message.pictures ?? []));
}

/** @returns {Chat} */
export function newChat() {
    return { version: VERSION, id: newId(), updated: Date.now(), messages: [], leaf: -1 };
}

/** @param {Chat} chat */
export function save(chat) {
    chats.set(chat.id, chat);
    if (write(PREFIX + chat.id, chat)) {
        unsaved.delete(chat);
    } else if (!unsaved.has(chat)) {
        unsaved.add(chat);
        toast("This chat is not saved: the browser's storage is full or off. Export your chats, or delete some.",
            { label: "Export", action: exportAll });
    }
}

/** @param {Chat} chat */
export function remove(chat) {
    chats.delete(chat.id);
    unsaved.delete(chat);
    storage()?.removeItem(PREFIX + chat.id);
    for (const waiting of unsaved) save(waiting);
}

export async function exportAll() {
    const list = [...chats.values()];
    const urls = await Promise.all(pictureIds(list).map(async (id) => [id, await pictures.find(id)]));
    const all = {
        version: VERSION,
        chats: list,
        pictures: urls.length ? Object.fromEntries(urls) : undefined,
        unreadable: Object.fromEntries(unreadable),
    };
    const href = URL.createObjectURL(new Blob([JSON.stringify(all)], { type: "application/json" }));
    Object.assign(document.createElement("a"), { href, download: "moraine-chats.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/**
 * Adds an export's chats. One that differs from a chat here of the same id is added beside it.
 * @param {string} text
 * @returns {number | null} how many were new, or null if the text is no export
 */
export function importAll(text) {
    const all = parse(text);
    if (all?.version !== VERSION || !Array.isArray(all.chats) || !all.chats.every(isChat)) return null;
    const known = new Set([...chats.values()].map((chat) => JSON.stringify(chat.messages)));
    const fresh = /** @type {Chat[]} */ (all.chats).filter((chat) => !known.has(JSON.stringify(chat.messages)));
    for (const chat of fresh)
        save(chats.has(chat.id) || unreadable.has(PREFIX + chat.id) ? { ...chat, id: newChat().id } : chat);
    for (const id of pictureIds(all.chats))
        if (pictures.isPicture(all.pictures?.[id]))
            pictures.find(id).then((own) => void (own || pictures.keep(id, all.pictures[id])));
    return fresh.length;
}

/**
 * The indices of the messages from the first to `leaf`.
 * @param {Chat} chat
 */
export function branch(chat, leaf = chat.leaf) {
    const indices = [];
    for (let index = leaf; index >= 0; index = chat.messages[index].parent) indices.push(index);
    return indices.reverse();
}

/** @param {Chat} chat @param {number} parent */
export function replies(chat, parent) {
    return chat.messages.flatMap((message, index) => (message.parent === parent ? [index] : []));
}

/** @param {Chat} chat */
export function title(chat) {
    const { content, files } = chat.messages[branch(chat)[0]];
    return content.trim().slice(0, 100).replace(/\s+/g, " ") || files?.[0]?.name || "An image";
}
