// Markdown that grows. The text is cut into pieces at lines where nothing later can change what came before, and
// only the last piece is parsed again, so the work for a new token does not grow with the answer.
import { codeBlock, h, patch } from "./dom.js";
import { markup, TAB } from "./markup.js";

const OPENING_FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const LIST_ITEM = /^(?:[-*+]|\d{1,9}[.)])(?: |$)/;
const TABLE_HEAD = /^[^|\n]{0,99}\|.{0,999}\n\|? *:?-+:? *\|[-:| ]{0,999}\n/m;
const LONG_PIECE = 4000; // characters, after which even a list, a table or a paragraph is cut
const LONGEST_PIECE = 30000; // and after which a piece is shown as it is

/**
 * An unfinished line as it will most likely look, so that its marks do not flash by: a list's first dash would
 * make a heading of the line above it.
 * @param {string} line
 */
function steady(line) {
    if (/^(?:[-=*+#>|:`~\s]*|\s*\d{1,9}\.?\s*)$/.test(line) || OPENING_FENCE.test(line)) return "";
    let length = line.length;
    while (" *`".includes(line[length - 1])) length--;
    const parts = line.slice(0, length).split("`");
    const prose = parts.filter((_, i) => i % 2 === 0).join(" ");
    return parts.join("`") + (parts.length % 2 ? "" : "`") + (prose.split("**").length % 2 ? "" : "**");
}

export class Markdown {
    element = h("div", { class: "markdown" });
    #box = this.#addBox();
    #piece = ""; // its whole lines
    #line = ""; // the line that is not whole yet
    #inList = false;
    #afterBlank = false;
    #verbatim = false;
    /** @type {{marks: string, indent: number} | null} */
    #fence = null;
    /**
     * The whole lines and the last line of a code block that is a piece of its own.
     * @type {Text[] | null}
     */
    #code = null;

    /** @param {string} text */
    append(text) {
        const lines = text.replaceAll("\r", "").split("\n");
        lines[0] = this.#line + lines[0];
        this.#line = lines.pop() ?? "";
        for (const line of lines) this.#take(line);
        if (this.#code) this.#code[1].data = this.#mayClose(this.#line) ? "" : this.#line;
        else this.#draw(this.#piece + (this.#fence ? this.#line : steady(this.#line)));
    }

    /** Shows the last line as it is, since no more will come. */
    end() {
        if (!this.#code) this.#draw(this.#piece + this.#line);
    }

    #addBox() {
        return this.element.appendChild(h("div", { class: "piece" }));
    }

    /** @param {string} source */
    #draw(source) {
        const blocks = this.#verbatim || source.length > LONGEST_PIECE ? null : markup(source);
        this.#verbatim = !blocks;
        patch(this.#box, blocks ?? h("p", { class: "verbatim", dir: "auto" }, source.replaceAll(TAB, "\t")));
    }

    #cut(nextPiece = "") {
        if (!this.#code) this.#draw(this.#piece);
        if (this.#box.firstChild) this.#box = this.#addBox();
        this.#piece = nextPiece;
        this.#inList = this.#verbatim = false;
        this.#code = null;
    }

    /**
     * Whether the line closes the open code block, or would with more marks.
     * @param {string} line
     */
    #mayClose(line) {
        const match = /^( *)(`+|~+)[ \t]*$/.exec(line);
        return !!this.#fence && match?.[2][0] === this.#fence.marks[0] && match[1].length < this.#fence.indent + 4;
    }

    /** @param {string} line */
    #take(line) {
        const nested = this.#fence && (this.#inList || this.#fence.indent >= 4);
        if (nested && /^\S/.test(line)) this.#fence = null; // what holds the code block has ended
        if (this.#fence) return this.#takeCode(line, this.#fence);

        const [, indent, marks, language] = OPENING_FENCE.exec(line) ?? [];
        if (marks) this.#fence = { marks, indent: indent.length };
        if (marks && !indent) {
            this.#cut();
            this.#code = [new Text(), new Text()];
            this.#box.append(codeBlock(language, ...this.#code));
            return;
        }
        if (/^\S/.test(line)) {
            const item = LIST_ITEM.test(line);
            const row = !item && line.includes("|"); // then the next piece repeats the table's head
            if (this.#afterBlank && !(item && this.#inList)) this.#cut();
            else if (this.#piece.length > LONG_PIECE) this.#cut(row ? TABLE_HEAD.exec(this.#piece)?.[0] : "");
            this.#inList ||= item;
        }
        this.#afterBlank = !line.trim();
        this.#piece += `${line}\n`;
    }

    /** @param {string} line @param {{marks: string, indent: number}} fence */
    #takeCode(line, { marks, indent }) {
        const closes = this.#mayClose(line) && line.trim().length >= marks.length;
        if (closes) this.#fence = null;
        if (!this.#code) {
            this.#piece += `${line.slice(0, indent)}${line.slice(indent).replaceAll("\t", TAB)}\n`;
        } else if (closes) {
            this.#code[1].data = "";
            this.#cut();
        } else {
            this.#code[0].appendData(`${line}\n`);
        }
        this.#afterBlank = false;
    }
}
