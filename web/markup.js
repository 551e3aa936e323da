// Renders a piece of Markdown, complete or not, as DOM nodes. It loads nothing, and links only to the web and to mail.
import { codeBlock, h } from "./dom.js";
import { lex } from "./lexer.js";

/** @typedef {import("./lexer.js").Token} Token */
/** @typedef {import("./dom.js").Child} Child */

/** Stands for a tab inside a list's code block, which marked would turn into spaces. It is no character. */
export const TAB = "\ufdd0";
const MAX_DEPTH = 24;
const MAX_COLUMNS = 64; // short rows are filled up, so a small text could make millions of cells
/** @type {Record<string, string>} */
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'", "&nbsp;": "\u00a0" };

/** @param {string} text */
function unescape(text) {
    return text.replace(/&(?:amp|lt|gt|quot|#39|nbsp);/g, (entity) => ENTITIES[entity]);
}

/** @param {Token} token @param {Child[]} label */
function link(token, label) {
    const href = unescape(token.href ?? "");
    if (!/^(https?:\/\/|mailto:)/i.test(href)) return token.raw;
    return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

/** @param {Token} token @param {number} depth */
function table(token, depth) {
    /** @param {"th" | "td"} tag @param {Token[]} cells */
    const row = (tag, cells) =>
        h("tr", {}, cells.map((cell, i) => h(tag, { class: token.align?.[i] }, nodes(cell.tokens, depth))));
    return h("div", { class: "scroller", tabindex: 0 },
        h("table", {},
            h("thead", {}, row("th", token.header ?? [])),
            h("tbody", {}, token.rows?.map((cells) => row("td", cells)))));
}

/** @param {Token} token @param {number} depth @returns {Child | Child[]} */
function node(token, depth) {
    if (depth > MAX_DEPTH) return token.raw;
    const inside = nodes(token.tokens, depth);
    switch (token.type) {
        case "space":
            return null;
        case "text":
        case "escape":
            return token.tokens ? h("p", {}, inside) : unescape(token.text);
        case "paragraph":
            return h("p", {}, inside);
        case "heading": // below the page's own
            return h(/** @type {const} */ (["h3", "h4", "h5"])[(token.depth ?? 1) - 1] ?? "h6", {}, inside);
        case "blockquote":
        case "strong":
        case "em":
        case "del":
        case "hr":
        case "br":
            return h(token.type, {}, inside);
        case "codespan":
            return h("code", { dir: "ltr" }, unescape(token.text));
        case "formula":
            return h("span", { class: "formula", dir: "ltr" }, token.text);
        case "code":
            return codeBlock(token.lang?.split(" ")[0] ?? "", token.text.replaceAll(TAB, "\t"));
        case "list":
            return h(token.ordered ? "ol" : "ul", { start: token.ordered && token.start }, nodes(token.items, depth));
        case "list_item": {
            const box = { type: "checkbox", disabled: true, checked: token.checked, "aria-label": "Done" };
            return h("li", { class: token.task && "task" }, token.task && h("input", box), inside);
        }
        case "table":
            return (token.header?.length ?? 0) > MAX_COLUMNS ? token.raw : table(token, depth);
        case "link":
            return link(token, inside);
        case "image":
            return link(token, [`Image: ${unescape(token.text) || token.href}`]);
        default:
            return token.raw;
    }
}

/** @param {Token[] | undefined} tokens @param {number} depth @returns {Child[]} */
function nodes(tokens, depth) {
    return tokens?.flatMap((token) => node(token, depth + 1)) ?? [];
}

/** @param {string} source @returns {Child[] | null} null if it is better shown as it is */
export function markup(source) {
    const tokens = lex(source);
    const blocks = tokens && nodes(tokens, 0);
    for (const block of blocks ?? []) if (block instanceof HTMLElement) block.dir ||= "auto";
    return blocks;
}
