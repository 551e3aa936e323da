// Making and changing nodes. Strings only ever become text: nothing on the page parses HTML.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * A function among the attributes listens for the event of that name; false and null leave an attribute out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
    const element = document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) {
        if (typeof value === "function") element.addEventListener(name, value);
        else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
    }
    for (const child of children.flat()) if (child) element.append(child);
    return element;
}

/** @param {string} tag @param {Record<string, string>} attributes @param {Node[]} children */
export function svg(tag, attributes, ...children) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
}

/**
 * @template {HTMLElement} [Type=HTMLElement]
 * @param {string} id
 * @param {new () => Type} [type]
 */
export function byId(id, type) {
    const element = document.getElementById(id);
    if (!(element instanceof (type ?? HTMLElement))) throw new Error(`index.html lacks #${id}`);
    return /** @type {Type} */ (element);
}

/** @param {string} name of a symbol in index.html */
export function icon(name) {
    return svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `#icon-${name}` }));
}

/** @param {string} name @param {string} label @param {(event: Event) => unknown} click */
export function iconButton(name, label, click) {
    return h("button", { type: "button", class: "quiet", title: label, "aria-label": label, click }, icon(name));
}

/** @param {Node} old @param {Node} fresh @returns {boolean} whether `old` could be made equal */
function patchNode(old, fresh) {
    if (old instanceof Text && fresh instanceof Text) {
        if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
        else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
        return true;
    }
    if (!(old instanceof Element) || !old.cloneNode().isEqualNode(fresh.cloneNode())) return false;
    patch(old, [...fresh.childNodes]);
    return true;
}

/**
 * Gives `parent` these children but keeps the nodes that it can, and with them selection, focus and scrolling.
 * A kept node keeps its listeners too.
 * @param {Element} parent
 * @param {(Child | Child[])[]} children
 */
export function patch(parent, ...children) {
    const old = [...parent.childNodes];
    const fresh = [...h("div", {}, ...children).childNodes];
    fresh.forEach((node, i) => {
        if (!old[i]) parent.append(node);
        else if (!patchNode(old[i], node)) old[i].replaceWith(node);
    });
    for (const node of old.slice(fresh.length)) node.remove();
}

/**
 * Tells a screen reader.
 * @param {string} text
 */
export function announce(text) {
    byId("announcer").replaceChildren(h("p", {}, text));
}

/**
 * Shows a message until it is dismissed or replaced, or else for `seconds`.
 * @param {string} text
 * @param {{label?: string, action?: () => void, seconds?: number}} options
 */
export function toast(text, { label, action, seconds } = {}) {
    const act = () => {
        box.remove();
        action?.();
    };
    /** @type {HTMLElement} */
    const box = h("div", { class: "toast" }, h("span", {}, text),
        label && h("button", { type: "button", click: act }, label),
        iconButton("close", "Dismiss", () => box.remove()));
    byId("toasts").replaceChildren(box);
    if (seconds) setTimeout(() => box.remove(), 1000 * seconds);
}

/** @param {string} text */
async function copy(text) {
    if (navigator.clipboard) return navigator.clipboard.writeText(text);
    // A page that came over plain HTTP from another machine has no clipboard API.
    const focus = document.activeElement;
    const area = document.body.appendChild(h("textarea", { class: "unseen", readonly: true }, text));
    area.select();
    const copied = document.execCommand("copy");
    area.remove();
    if (focus instanceof HTMLElement) focus.focus();
    if (!copied) throw new Error("refused");
}

/** @param {string} label @param {() => string} text */
export function copyButton(label, text) {
    const button = iconButton("copy", label, async () => {
        try {
            await copy(text());
        } catch {
            return toast("The browser refused to copy. Select the text instead.", { seconds: 8 });
        }
        announce("Copied");
        button.replaceChildren(icon("check"));
        setTimeout(() => button.replaceChildren(icon("copy")), 1500);
    });
    return button;
}

/**
 * A block of code with a title and a copy button.
 * @param {string} title
 * @param {Child[]} text
 */
export function codeBlock(title, ...text) {
    const code = h("code", {}, text);
    return h("figure", { class: "code", dir: "ltr" },
        h("figcaption", {}, h("span", {}, title), copyButton("Copy code", () => code.textContent ?? "")),
        h("pre", { tabindex: 0 }, code));
}
