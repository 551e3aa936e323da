// The map of the expert cache: a row for each layer, and a cell for each expert in the colour of its tier.
import { byId, h, patch } from "./dom.js";
import { count, number, percent } from "./format.js";

/** @typedef {{layer: number, column: number}} Place */

const TIERS = [
    { letter: "V", name: "VRAM", style: "vram" },
    { letter: "R", name: "RAM", style: "ram" },
    { letter: "D", name: "SSD", style: "disk" },
];
const HINT = "Point at the map, or focus it and use the arrow keys.";
/** @type {Record<string, [number, number] | undefined>} */
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const canvas = byId("map", HTMLCanvasElement);
const sortedBox = byId("map-sorted", HTMLInputElement);

/** @type {string[]} */
let layers = [];
/** @type {string[]} */
let before = [];
/** @type {Place | null} */
let cursor = null;

/** @param {string} row @param {string} letter */
function share(row, letter) {
    return row.split(letter).length - 1;
}

/**
 * The experts of a layer, from left to right.
 * @param {string} row
 */
function order(row) {
    const experts = [...Array(row.length).keys()];
    return sortedBox.checked ? TIERS.flatMap(({ letter }) => experts.filter((i) => row[i] === letter)) : experts;
}

/** @param {string} style */
function colour(style) {
    const swatch = byId("map-legend").querySelector(`.swatch.${style}`);
    return swatch ? getComputedStyle(swatch).backgroundColor : "transparent";
}

export function drawMap() {
    const context = canvas.getContext("2d");
    if (!context || !layers.length || !canvas.clientWidth) return;
    const [rows, columns] = [layers.length, layers[0].length];
    // Whole pixels for each cell, which the browser then scales: uneven cells would draw patterns of their own.
    const cell = Math.ceil((canvas.clientWidth * devicePixelRatio) / columns);
    const height = Math.round(Math.min(40, Math.max(6, 340 / rows)));
    const pitch = Math.round(height * devicePixelRatio);
    const rowGap = Math.max(1, Math.round(pitch / 12));
    const columnGap = columns <= 64 ? rowGap : 0;
    canvas.style.height = `${rows * height}px`;
    [canvas.width, canvas.height] = [columns * cell, rows * pitch];

    const colours = new Map(TIERS.map(({ letter, style }) => [letter, colour(style)]));
    const moved = colour("moved");
    layers.forEach((row, layer) => {
        const paints = order(row).map((expert) =>
            row[expert] === "V" && (before[layer]?.[expert] ?? "V") !== "V" ? moved : colours.get(row[expert]));
        for (let start = 0, end = 1; start < columns; start = end++) {
            while (!columnGap && end < columns && paints[end] === paints[start]) end++;
            context.fillStyle = paints[start] ?? "transparent";
            context.fillRect(start * cell, layer * pitch, (end - start) * cell - columnGap, pitch - rowGap);
        }
    });
    if (cursor) {
        context.strokeStyle = moved;
        context.lineWidth = devicePixelRatio;
        context.strokeRect(0, cursor.layer * pitch, canvas.width, pitch - rowGap);
        context.lineWidth = 2 * devicePixelRatio;
        context.strokeRect(cursor.column * cell, cursor.layer * pitch, cell - columnGap, pitch - rowGap);
    }
}

function describeCursor() {
    const row = cursor && layers[cursor.layer];
    if (!cursor || !row) return HINT;
    const expert = order(row)[cursor.column];
    const tier = TIERS.find(({ letter }) => letter === row[expert]);
    const shares = TIERS.map(({ letter, name }) => `${share(row, letter)} in ${name}`).join(", ");
    return `Layer ${cursor.layer}, expert ${expert}: ${tier?.name}. The layer has ${shares}.`;
}

/** @param {Place | null} place */
function point(place) {
    const within = (/** @type {number} */ value, /** @type {number} */ limit) =>
        Math.max(0, Math.min(limit - 1, Math.floor(value)));
    cursor = place && layers.length
        ? { layer: within(place.layer, layers.length), column: within(place.column, layers[0].length) }
        : null;
    patch(byId("map-readout"), describeCursor());
    drawMap();
}

/** @param {string[]} now */
export function showMap(now) {
    [before, layers] = [layers, now];
    const all = layers.join("");
    const shape = `${count(layers.length, "layer")} of ${count(layers[0].length, "expert")}`;
    const entries = TIERS.map(({ letter, name, style }) => {
        const experts = share(all, letter);
        return h("li", {}, h("i", { class: `swatch ${style}` }), `${name} `,
            h("b", {}, number(experts)), h("span", {}, ` ${percent(experts / all.length)}`));
    });
    patch(byId("map-legend"), entries, h("li", {}, h("i", { class: "swatch moved" }), "Just moved to VRAM"));
    patch(byId("map-shape"), shape);
    patch(byId("map-last-layer"), String(layers.length - 1));
    canvas.setAttribute("aria-label", `Map of ${shape}`);
    point(cursor);
}

export function startMap() {
    const aim = (/** @type {PointerEvent} */ event) => point(layers.length ? {
        layer: (event.offsetY / canvas.clientHeight) * layers.length,
        column: (event.offsetX / canvas.clientWidth) * layers[0].length,
    } : null);
    canvas.addEventListener("pointermove", aim);
    canvas.addEventListener("pointerdown", aim);
    canvas.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && point(null));
    canvas.addEventListener("blur", () => point(null));
    canvas.addEventListener("keydown", (event) => {
        const [down, right] = STEPS[event.key] ?? [0, 0];
        if (!down && !right) return;
        event.preventDefault();
        const stride = event.shiftKey ? 16 : 1;
        const { layer, column } = cursor ?? { layer: -down * stride, column: -right * stride };
        point({ layer: layer + down * stride, column: column + right * stride });
    });
    sortedBox.addEventListener("change", () => point(cursor));
    addEventListener("resize", drawMap);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawMap);
}
