// The monitor: rates, memory and requests, from the server's status.
import { byId, h, patch, svg } from "./dom.js";
import { count, duration, number, percent, rate, size } from "./format.js";

/** @typedef {import("./api.js").Status} Status */
/** @typedef {import("./format.js").Maybe} Maybe */

const WINDOW_SECONDS = 120;
const TIERS = /** @type {const} */ ([["vram", "VRAM"], ["ram", "RAM"], ["disk", "SSD"]]);
const PARTS = [
    ["experts", "Experts"],
    ["dense", "Dense weights"],
    ["table", "N-gram table"],
    ["sequences", "KV cache and state"],
    ["conversations", "Prefix cache"],
    ["work", "Buffers"],
    ["driver", "Driver"],
];
const APIS = new Map([["chat", "Chat"], ["completions", "Completions"], ["responses", "Responses"],
    ["messages", "Messages"]]);
const FINISHES = new Map([["stop", "Done"], ["length", "Cut off"], ["cancelled", "Stopped"], ["error", "Failed"]]);

/** @type {{time: number, rates: Status["rates"]}[]} */
let samples = [];

/** @param {Status} status */
export function recordRates({ uptime_s: time, rates }) {
    samples = [...samples.filter((old) => old.time < time && old.time > time - WINDOW_SECONDS), { time, rates }];
}

/** @param {keyof Status["rates"]} name @param {number} top the value at the upper edge */
function sparkline(name, top) {
    const now = samples[samples.length - 1].time;
    const span = Math.max(now - samples[0].time, WINDOW_SECONDS / 8);
    const points = samples.flatMap(({ time, rates }) => {
        const value = rates[name];
        const x = 100 - (100 * (now - time)) / span;
        return value === null ? [] : [[x.toFixed(1), (39 - (37 * value) / (top || 1)).toFixed(1)]];
    });
    const area = points.length ? `${points[0][0]},40 ${points.join(" ")} ${points[points.length - 1][0]},40` : "";
    const box = { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": "true" };
    return svg("svg", box, svg("polygon", { points: area }), svg("polyline", { points: points.join(" ") }));
}

/** @param {Status} status */
function gauges({ rates, recent, totals, device }) {
    /** @param {string} title @param {string} value @param {string} unit @param {string} note @param {Node} chart */
    const gauge = (title, value, unit, note, chart) =>
        h("section", { class: "gauge" }, h("h2", {}, title),
            h("p", { class: "value" }, h("b", {}, value), ` ${unit}`), chart, h("p", { class: "note" }, note));
    /** @param {string} title @param {"predicted_per_second" | "prompt_per_second"} name @param {string} note */
    const speed = (title, name, note) => {
        const last = recent.find((request) => request[name])?.[name];
        const peak = Math.max(...samples.map((sample) => sample.rates[name]));
        const unit = rates[name] || !last ? "tokens/s" : "tokens/s last time";
        return gauge(title, rate(rates[name] || last), unit, note, sparkline(name, peak));
    };
    const drafts = totals.draft_n ? `, ${percent(totals.draft_n_accepted / totals.draft_n)} of drafts accepted` : "";
    const hits = rates.hit_rate ?? recent.find((request) => request.hit_rate !== null)?.hit_rate;
    const misses = device?.gpu ? "Misses run on the CPU, or cross PCIe" : "No GPU: the CPU computes all experts";
    return [
        speed("Decode", "predicted_per_second", `${count(totals.predicted_n, "token")} in all${drafts}`),
        speed("Prefill", "prompt_per_second",
            `${count(totals.prompt_n, "token")} in all, and ${number(totals.cache_n)} from the prefix cache`),
        gauge("Expert cache hit rate", percent(device?.gpu ? hits : null), "", misses, sparkline("hit_rate", 1)),
    ];
}

/** @param {string} style @param {string} name @param {Record<string, Maybe>} bytes */
function tier(style, name, bytes) {
    const parts = PARTS.flatMap(([key, label]) => (bytes[key] ? [{ key, label, amount: Number(bytes[key]) }] : []));
    const used = parts.reduce((sum, { amount }) => sum + amount, 0);
    const bar = parts.map(({ amount }, i) => {
        const piece = h("i", { class: `shade-${i}` });
        piece.style.width = `${((100 * amount) / Math.max(used, bytes.limit ?? 0)).toFixed(2)}%`;
        return piece;
    });
    return h("section", { class: `tier ${style}` },
        h("header", {}, h("h3", {}, name),
            used ? h("p", {}, h("b", {}, size(used)), bytes.limit ? ` of ${size(bytes.limit)}` : "")
                : h("p", {}, "Not in use")),
        h("div", { class: "bar" }, bar),
        h("dl", {}, parts.flatMap(({ label, amount }, i) =>
            [h("dt", {}, h("i", { class: `swatch shade-${i}` }), label), h("dd", {}, size(amount))])));
}

/** @param {Status} status */
function requests({ active, recent }) {
    /** @type {(request: {id: number, api: string}, style: string, state: string, cells: string[]) => Node} */
    const row = ({ id, api }, style, state, cells) =>
        h("tr", {}, h("td", {}, h("span", { class: "number" }, String(id)), APIS.get(api) ?? api),
            h("td", {}, h("span", { class: `state ${style}` }, state)),
            cells.map((cell) => h("td", { class: "right" }, cell)));
    const rows = [
        ...[...active].reverse().map((job) => {
            const prefill = `Prefill, ${percent(job.prompt_done / job.prompt_tokens)}`;
            const state = job.phase === "reading" ? prefill : job.phase === "writing" ? "Decode" : "Waiting";
            return row(job, "live", state, [number(job.prompt_tokens), "", "", number(job.predicted_n), "", "", ""]);
        }),
        ...recent.map((job) => row(job, job.finish, FINISHES.get(job.finish) ?? job.finish, [
            number((job.prompt_n ?? 0) + (job.cache_n ?? 0)), number(job.cache_n), rate(job.prompt_per_second),
            number(job.predicted_n), rate(job.predicted_per_second), percent(job.hit_rate),
            percent(job.draft_n ? (job.draft_n_accepted ?? 0) / job.draft_n : null),
        ])),
    ];
    return rows.length ? rows : h("tr", {}, h("td", { colspan: 9, class: "note" }, "No requests yet."));
}

/** @param {Status} status */
function machine({ model, device, plan, uptime_s, version }) {
    const facts = [
        `${model.name}, ${size(model.file_bytes)}`,
        device?.gpu && `${device.gpu}${device.driver ? `, driver ${device.driver}` : ""}`,
        device?.threads && `${count(device.threads, "CPU thread")}, ${device.cpu_kernels}`,
        plan && `${number(plan.max_context)}-token context`,
        `Moraine ${version}, up ${duration(Math.max(1, Math.round(uptime_s)))}`,
    ];
    return facts.map((fact) => (fact ? h("span", {}, fact) : null));
}

/** @param {Status | null} status */
export function showMonitor(status) {
    const memory = status?.memory;
    byId("monitor").classList.toggle("stale", !memory);
    if (!status || !memory) return;
    byId("monitor-body").hidden = false;
    patch(byId("machine"), machine(status));
    patch(byId("gauges"), gauges(status));
    patch(byId("tiers"), TIERS.map(([key, name]) => tier(key, name, memory[key])));
    patch(byId("traffic"), `${count(status.experts?.swaps ?? 0, "swap")}, ` +
        `${count(status.experts?.file_reads ?? 0, "read")} from the SSD`);
    patch(byId("load"), `${status.running} running, ${status.waiting} waiting, ` +
        `${number(status.totals.requests)} in all`);
    patch(byId("requests"), requests(status));
}
