// One message on the page.
import { copyButton, h, icon, iconButton, patch } from "./dom.js";
import { fileView } from "./files.js";
import { count, duration, number, percent, rate } from "./format.js";
import { Markdown } from "./markdown.js";
import { find, thumbnail } from "./pictures.js";

/** @typedef {import("./store.js").Message} Message */
/**
 * @typedef {object} Actions
 * @property {number} version which of its siblings the message is, from 0
 * @property {number} versions
 * @property {(version: number) => void} choose
 * @property {(content: string, pictures: string[], files: Message["files"]) => void} resend
 * @property {() => void} regenerate
 */

const ENDINGS = new Map([
    ["stopped", "Stopped."],
    ["length", "Cut off: the answer reached its length limit, or the context is full."],
]);

/**
 * Whether a key press in a text field means "send". On a touch screen, Enter is the only way to a new line.
 * @param {KeyboardEvent} event
 */
export function sends(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return false;
    return event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
}

/** @param {HTMLTextAreaElement} area */
export function fitHeight(area) {
    area.style.height = "auto";
    if (area.scrollHeight) area.style.height = `${area.scrollHeight}px`;
}

/**
 * A button that changes the chat, which must wait while an answer is generated.
 * @param {Parameters<typeof iconButton>} parameters
 */
function changer(...parameters) {
    const button = iconButton(...parameters);
    button.classList.add("changes");
    return button;
}

/** @param {Actions} actions */
function versionPicker({ version, versions, choose }) {
    const step = (/** @type {number} */ by) => () => choose((version + by + versions) % versions);
    return versions > 1 && h("span", { class: "versions" },
        changer("left", "Previous version", step(-1)),
        `${version + 1} of ${versions}`,
        changer("right", "Next version", step(1)));
}

/** @param {import("./api.js").Timings} [timings] */
function figures(timings) {
    if (!timings?.predicted_n) return null;
    const { cache_n, prompt_n = 0, draft_n, draft_n_accepted = 0 } = timings;
    const parts = [
        `decode ${count(timings.predicted_n, "token")} at ${rate(timings.predicted_per_second)}/s`,
        `prefill ${number(prompt_n)} at ${rate(timings.prompt_per_second)}/s`,
        cache_n ? `${number(cache_n)} cached` : "",
        draft_n ? `${percent(draft_n_accepted / draft_n)} of drafts accepted` : "",
    ];
    return h("span", { class: "figures" }, parts.map((part) => part && h("span", {}, part)));
}

/** @param {Message} message @param {Actions} actions */
export function question(message, actions) {
    const editButton = changer("edit", "Edit", edit);
    const ids = message.pictures ?? [];
    const pictures = h("div", { class: "pictures", hidden: !ids.length }, ids.map((id) => thumbnail(find(id))));
    const files = (message.files ?? []).map(fileView);
    const shown = [
        h("h2", { class: "unseen" }, "You"),
        pictures,
        ...files,
        h("p", { class: "bubble", dir: "auto", hidden: !message.content }, message.content),
        h("footer", {}, versionPicker(actions), copyButton("Copy message", () => message.content), editButton),
    ];
    const article = h("article", { class: "question" }, shown);

    function edit() {
        const cancel = () => (article.replaceChildren(...shown), editButton.focus());
        const attached = message.files ?? [];
        const names = [...ids.map((_, i) => `Image ${i + 1}`), ...attached.map(({ name }) => name)];
        const boxes = names.map(() => h("input", { type: "checkbox", checked: true }));
        const submit = (/** @type {Event} */ event) => {
            event.preventDefault();
            const kept = boxes.map((box) => box.checked);
            if (!area.value.trim() && !kept.includes(true)) return;
            actions.resend(area.value, ids.filter((_, i) => kept[i]), attached.filter((_, i) => kept[ids.length + i]));
        };
        const keydown = (/** @type {KeyboardEvent} */ event) => {
            event.stopPropagation(); // or Escape would also stop an answer
            if (event.key === "Escape" && !event.isComposing) cancel();
            else if (sends(event)) submit(event);
        };
        const area = h("textarea", { dir: "auto", rows: 1, "aria-label": "Edit your message", keydown });
        area.value = message.content;
        area.addEventListener("input", () => fitHeight(area));
        article.replaceChildren(pictures, ...files, h("form", { class: "field", submit }, area,
            h("div", { class: "kept", hidden: !names.length },
                names.map((name, i) => h("label", { dir: "auto", title: "Send it again" }, boxes[i], name))),
            h("div", { class: "row" },
                h("button", { type: "button", click: cancel }, "Cancel"),
                h("button", { class: "primary changes" }, "Send"))));
        fitHeight(area);
        area.focus();
    }
    return article;
}

export class Answer {
    #markdown = new Markdown();
    #thoughts = new Text();
    #label = h("span");
    #thinking = h("details", { class: "thinking", hidden: true },
        h("summary", {}, icon("right"), this.#label), h("p", { dir: "auto" }, this.#thoughts));
    #footer = h("footer");
    #shown = 0; // characters of the content
    element = h("article", { class: "answer", "aria-busy": "true" },
        h("h2", { class: "unseen" }, "Answer"), this.#thinking, this.#markdown.element, this.#footer);

    /** @param {Message} message */
    constructor(message) {
        this.message = message;
    }

    /**
     * Shows what the message has gained.
     * @param {string} activity what the server is doing
     */
    update(activity) {
        const { content, reasoning = "", thought } = this.message;
        this.#thinking.hidden = !reasoning.trim();
        this.#thoughts.appendData(reasoning.slice(this.#thoughts.length));
        const time = thought && thought >= 1 ? ` for ${duration(thought)}` : "";
        patch(this.#label, `${activity && !content ? "Thinking" : "Thought"}${time}`);
        if (content.length > this.#shown) this.#markdown.append(content.slice(this.#shown));
        this.#shown = content.length;
        patch(this.#footer, h("span", { class: "activity" }, activity));
    }

    /** @param {Actions} actions */
    finish(actions) {
        const { content, finish = "", error, timings } = this.message;
        this.update("");
        this.#markdown.end();
        this.element.removeAttribute("aria-busy");
        const ending = error ?? ENDINGS.get(finish) ?? (content.trim() ? "" : "The model gave no answer.");
        if (ending) this.#footer.before(h("p", { class: error ? "ending error" : "ending", dir: "auto" }, ending));
        this.#footer.replaceChildren();
        patch(this.#footer, versionPicker(actions), content && copyButton("Copy answer", () => content),
            changer("again", "Regenerate", actions.regenerate), figures(timings));
    }
}
