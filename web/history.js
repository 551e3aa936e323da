// The list of chats, with search, deletion, export and import.
import { byId, h, iconButton, toast } from "./dom.js";
import { count } from "./format.js";
import * as store from "./store.js";

/** @typedef {import("./store.js").Chat} Chat */

const DAY_MS = 86400000;
const UNDO_SECONDS = 20;
const search = byId("search", HTMLInputElement);
const toggle = byId("history-toggle");

/** @type {(chat: Chat) => void} */
let deleteChat;
let sweeping = 0; // a timer

/** @param {number} time */
function period(time) {
    const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - time) / DAY_MS);
    return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days < 7 ? "This week" : "Earlier";
}

/** @param {Chat} open */
export function showHistory(open) {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = [...store.chats.values()]
        .filter((chat) => words.every((word) => chat.messages.some((m) => m.content.toLowerCase().includes(word))))
        .sort((a, b) => b.updated - a.updated);
    const entry = (/** @type {Chat} */ chat) =>
        h("li", {},
            h("a", { href: `#chat/${chat.id}`, dir: "auto", "aria-current": chat === open && "true" },
                store.title(chat)),
            iconButton("trash", `Delete "${store.title(chat)}"`, () => deleteChat(chat)));
    const groups = [...new Set(found.map((chat) => period(chat.updated)))].flatMap((name) => [
        h("h2", {}, name),
        h("ul", {}, found.filter((chat) => period(chat.updated) === name).map(entry)),
    ]);
    const note = (/** @type {string} */ text) => h("p", { class: "note" }, text);
    if (!found.length) groups.push(note(words.length ? "No chat matches." : "Your chats stay in this browser."));
    if (store.unreadable.size)
        groups.push(note(`${count(store.unreadable.size, "chat")} cannot be read. Nothing was removed, and Export ` +
            "includes the stored text."));
    byId("chats").replaceChildren(...groups);
    search.hidden = !store.chats.size;
}

/**
 * On a narrow screen the list takes the thread's place.
 * @param {boolean} open
 */
export function revealHistory(open) {
    toggle.setAttribute("aria-expanded", String(open));
    byId("chat").classList.toggle("browsing", open);
}

/** @param {() => Chat} openChat @param {(chat: Chat) => unknown} onDelete */
export function startHistory(openChat, onDelete) {
    const refresh = () => showHistory(openChat());
    deleteChat = (chat) => {
        onDelete(chat);
        store.remove(chat);
        if (chat === openChat()) location.hash = "#chat";
        refresh();
        byId("new-chat").focus();
        toast("Chat deleted.", { label: "Undo", action: () => (store.save(chat), refresh()), seconds: UNDO_SECONDS });
        clearTimeout(sweeping);
        sweeping = setTimeout(store.sweepPictures, 1000 * UNDO_SECONDS);
    };
    search.addEventListener("input", refresh);
    toggle.addEventListener("click", () => revealHistory(toggle.getAttribute("aria-expanded") !== "true"));
    byId("history").addEventListener("click", ({ target }) => {
        if (target instanceof Element && target.closest("a")) revealHistory(false);
    });

    const file = byId("import-file", HTMLInputElement);
    byId("export").addEventListener("click", store.exportAll);
    byId("import").addEventListener("click", () => file.click());
    file.addEventListener("change", async () => {
        const added = store.importAll((await file.files?.[0]?.text()) ?? "");
        file.value = "";
        refresh();
        if (added === null) toast("That file is not an export of this page's chats. Nothing was changed.");
        else if (!store.unsaved.size) toast(`Imported ${count(added, "new chat")}.`, { seconds: 8 });
    });
}
