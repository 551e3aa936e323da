// The server's routes; docs/server.md describes their responses.
import { asPrompt } from "./files.js";
import { find } from "./pictures.js";
import { settings } from "./settings.js";

/** @typedef {{stage: string, done: number, total: number}} Loading */
/** @typedef {{model?: string, max_context?: number, api_key?: boolean, images?: boolean, loading?: Loading}} Health */
/**
 * @typedef {{cache_n?: number, prompt_n?: number, prompt_per_second?: number, predicted_n?: number,
 *     predicted_per_second?: number, draft_n?: number, draft_n_accepted?: number}} Timings
 */
/**
 * @typedef {object} Status
 * @property {"loading" | "ready" | "unloaded" | "draining" | "failed" | "stalled"} state
 * @property {string} version
 * @property {number} uptime_s
 * @property {Loading | null} loading
 * @property {{name: string, file_bytes: number, experts_used: number}} model
 * @property {{gpu: string | null, vram_total: number | null, driver: string | null, cpu_kernels: string | null,
 *     threads: number | null} | null} device
 * @property {{max_context: number} | null} plan
 * @property {Record<"vram" | "ram" | "disk", Record<string, number | null>> | null} memory
 * @property {{swaps: number, file_reads: number} | null} experts
 * @property {{prompt_per_second: number, predicted_per_second: number, hit_rate: number | null}} rates
 * @property {{requests: number, prompt_n: number, cache_n: number, predicted_n: number, draft_n: number,
 *     draft_n_accepted: number}} totals
 * @property {number} running
 * @property {number} waiting
 * @property {{id: number, api: string, phase: string, prompt_tokens: number, prompt_done: number,
 *     predicted_n: number}[]} active
 * @property {(Timings & {id: number, api: string, finish: string, hit_rate: number | null})[]} recent
 */
/**
 * What the page knows of the server. `status` is null unless it answers and takes the key.
 * @typedef {{state: Status["state"] | "locked" | "offline", health: Health, status: Status | null}} Server
 */
/**
 * @typedef {object} Chunk
 * @property {{delta?: {content?: string, reasoning_content?: string}, finish_reason?: string}[]} [choices]
 * @property {{total: number, processed: number}} [prompt_progress]
 * @property {Timings} [timings]
 */

const TIMEOUT_MS = 15000;

function deadline() {
    const abort = new AbortController();
    setTimeout(() => abort.abort(), TIMEOUT_MS);
    return abort.signal;
}

/** @param {string} path @param {RequestInit} [options] */
function request(path, options = { signal: deadline() }) {
    const headers = new Headers(options.headers);
    // A header holds bytes, and the server compares them with the key's UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(settings.key.trim()));
    if (key) headers.set("Authorization", `Bearer ${key}`);
    return fetch(path, { ...options, headers, cache: "no-store" });
}

/** @param {Server | null} last @returns {Promise<Server>} */
export async function fetchServer(last) {
    try {
        const known = last?.state === "ready" ? last.health : null;
        /** @type {Health} */
        const health = known ?? (await (await request("health")).json());
        const response = health.api_key && !settings.key ? null : await request("status");
        if (!response || response.status === 401) return { state: "locked", health, status: null };
        if (!response.ok) throw new Error(response.statusText);
        /** @type {Status} */
        const status = await response.json();
        const restarted = status.uptime_s < (last?.status?.uptime_s ?? 0);
        if (known && restarted) return fetchServer(null);
        // It may have finished loading between the two requests.
        return { state: health.loading && !health.max_context ? "loading" : status.state, health, status };
    } catch {
        return { state: "offline", health: last?.health ?? {}, status: null };
    }
}

/** @returns {Promise<string[] | null>} for each layer, a letter for each expert */
export async function fetchExperts() {
    try {
        return (await (await request("status/experts")).json()).layers ?? null;
    } catch {
        return null;
    }
}

/** @returns {Promise<Record<string, import("./agents.js").Agent> | null>} */
export async function fetchAgents() {
    try {
        const response = await request("agents.json");
        return response.ok ? await response.json() : null;
    } catch {
        return null;
    }
}

/**
 * Throws an error whose message is for the user, unless the server accepts the request.
 * @param {string} path @param {string} body @param {AbortSignal} [signal]
 */
async function post(path, body, signal) {
    const headers = { "Content-Type": "application/json" };
    const response = await request(path, { method: "POST", headers, body, signal }).catch(() => null);
    if (!response?.body) throw new Error("The server does not answer. Check that it is still running.");
    if (response.ok) return response.body;
    const reply = await response.json().catch(() => null);
    throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

/**
 * Unloading waits for the running requests.
 * @param {boolean} loaded
 */
export async function setLoaded(loaded) {
    await new Response(await post(loaded ? "load" : "unload", "{}")).text();
}

/**
 * The data of server-sent events.
 * @param {ReadableStream<Uint8Array>} body
 */
async function* events(body) {
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
        const { value, done } = await reader.read();
        if (done) return;
        const lines = (rest + value).split("\n");
        rest = lines.pop() ?? "";
        for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
    }
}

/**
 * An earlier answer is sent with its reasoning, so that it renders to the same tokens and hits the prefix cache.
 * @param {import("./store.js").Message} message
 */
async function turn({ role, content: typed, reasoning, pictures = [], files = [] }) {
    const content = [...files.map(asPrompt), typed].filter(Boolean).join("\n\n");
    const urls = (await Promise.all(pictures.map(find))).filter(Boolean);
    const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
    return { role, content: urls.length ? parts : content, reasoning_content: reasoning || undefined };
}

/**
 * Throws an error whose message is for the user, unless the answer completes.
 * @param {import("./store.js").Message[]} conversation
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* complete(conversation, signal) {
    const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
    const turns = (await Promise.all(conversation.map(turn))).filter(({ content }) => content);
    const body = JSON.stringify({
        model: "moraine",
        messages: [...system, ...turns],
        reasoning_effort: settings.effort,
        temperature: settings.temperature ? Number(settings.temperature) : undefined,
        max_tokens: settings.maxTokens ? Number(settings.maxTokens) : undefined,
        stream: true,
        return_progress: true,
    });
    const stream = await post("v1/chat/completions", body, signal);
    let problem = "The connection broke before the answer was complete.";
    try {
        for await (const data of events(stream)) {
            if (data === "[DONE]") return;
            const chunk = JSON.parse(data);
            if (chunk.error) {
                problem = chunk.error.message;
                break;
            }
            yield chunk;
        }
    } catch {
        // A broken connection and a broken event end the answer alike.
    }
    throw new Error(problem);
}
