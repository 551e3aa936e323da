// Text and source files in a message.
import { h, icon } from "./dom.js";
import { count, size } from "./format.js";

/** @typedef {{name: string, text: string}} TextFile */

const MAX_BYTES = 1 << 20; // about as much as the longest context holds

/**
 * Throws an error whose message is for the user, unless the file is text.
 * @param {File} file
 * @returns {Promise<TextFile>}
 */
export async function readTextFile(file) {
    const { name } = file;
    if (file.size > MAX_BYTES) throw new Error(`${name} is over ${size(MAX_BYTES)}: paste the part that matters.`);
    const bytes = await file.arrayBuffer().catch(() => null);
    if (!bytes) throw new Error(`${name} cannot be read. If it is a folder, add the files in it.`);
    try {
        const text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
        if (!text.includes("\0")) return { name, text };
    } catch {
        // Refused below.
    }
    throw new Error(`${name} is neither an image nor text in UTF-8: convert it first.`);
}

/**
 * What the model reads: the name, then the text in a fence that nothing in it can close.
 * @param {TextFile} file
 */
export function asPrompt({ name, text }) {
    const fence = (text.match(/`{3,}/g) ?? []).reduce((long, run) => (run.length < long.length ? long : `${run}\``), "```");
    return `${name}:\n${fence}\n${text}${text.endsWith("\n") ? "" : "\n"}${fence}`;
}

/** @param {TextFile} file */
export function fileLabel({ name, text }) {
    const lines = text.split("\n").length - Number(!text || text.endsWith("\n"));
    return [icon("file"), h("b", { dir: "auto", title: name }, name), h("span", {}, count(lines, "line"))];
}

/**
 * Folded, until it is clicked.
 * @param {TextFile} file
 */
export function fileView(file) {
    return h("details", { class: "file" }, h("summary", {}, fileLabel(file)), h("pre", { tabindex: 0 }, file.text));
}
