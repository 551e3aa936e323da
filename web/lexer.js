// Markdown to marked's tokens, with HTML left as text, formulas left as they are, and the work bounded.
import { Lexer, Tokenizer } from "./vendor/marked.js";

/** @typedef {import("./vendor/marked.js").Token} Token */

// Each step of the lexer may scan the rest of its text, which some texts make quadratic. Prose needs a hundredth.
const MAX_WORK = 4e6;
const FORMULA = /^(?:\$\$[^]+?\$\$|\\\[[^]+?\\\]|\\\(.+?\\\)|\$(?=[^\s$])[^$\n`]*[^\s$`]\$(?!\d))/;

class TextOnly extends Tokenizer {
    html() {
        return undefined;
    }

    // A definition would vanish from the answer, while its links may have been shown long before.
    def() {
        return undefined;
    }

    // The only way to break a line in a table.
    /** @param {string} source */
    tag(source) {
        const match = /^<br ?\/?>/.exec(source);
        return match ? { type: "br", raw: match[0], text: "" } : undefined;
    }
}

/** @param {string} source */
function formula(source) {
    const match = FORMULA.exec(source);
    return match ? { type: "formula", raw: match[0], text: match[0] } : undefined;
}

/** @param {string} source @returns {Token[] | null} null if the text is too costly to parse */
export function lex(source) {
    let work = 0;
    /** @param {string} rest */
    const charge = (rest) => {
        work += rest.length;
        if (work > MAX_WORK) throw new RangeError("too much work");
        return undefined;
    };
    const extensions = {
        block: [charge],
        inline: [charge, formula],
        startInline: [(/** @type {string} */ rest) => rest.indexOf("$")],
    };
    try {
        return new Lexer({ gfm: true, breaks: true, tokenizer: new TextOnly(), extensions }).lex(source);
    } catch {
        return null;
    }
}
