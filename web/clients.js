// What to paste into each client.

/**
 * @typedef {object} ServerInfo
 * @property {URL} root the server's address, ending in a slash
 * @property {string} model
 * @property {number} context
 * @property {string} key
 * @property {boolean} locked whether the server has a key
 * @property {boolean} images whether it takes images
 */
/** @typedef {{name: string, about: string, warning?: string | false, blocks: [string, string][]}} Client */

/** @param {string} text */
function shell(text) {
    return /^[\w./:@-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/**
 * Also a string of Python, TOML and YAML.
 * @param {unknown} value
 */
function json(value) {
    return JSON.stringify(value, null, 2);
}

/** @param {Record<string, string | number>} variables */
function exports(variables) {
    return Object.entries(variables).map(([name, value]) => `export ${name}=${shell(String(value))}`).join("\n");
}

/** @param {ServerInfo} info @returns {Client[]} */
export function clients({ root, model, context, key, locked, images }) {
    const api = `${root}v1`;
    const tooSmall = (/** @type {number} */ min, /** @type {string} */ why) =>
        context < min && `${why} This server has ${context.toLocaleString("en")}: raise --max-context.`;
    const fromDocker = api.replace(/\/\/(localhost|127\.0\.0\.1|\[::1\])/, "//host.docker.internal");
    const hello = { model, messages: [{ role: "user", content: "Hello!" }] };
    const opencode = {
        model: `moraine/${model}`,
        provider: {
            moraine: {
                npm: "@ai-sdk/openai-compatible",
                name: "Moraine",
                options: { baseURL: api, apiKey: key },
                models: {
                    [model]: {
                        limit: { context, output: Math.min(32000, Math.floor(context / 4)) },
                        ...(images && { modalities: { input: ["text", "image"], output: ["text"] } }),
                    },
                },
            },
        },
    };
    return [
        {
            name: "Claude Code",
            about: "Uses the Messages API. Its first prompt is long; later turns come from the prefix cache.",
            warning: tooSmall(32768, "Its first prompt alone is about 25,000 tokens."),
            blocks: [["Terminal", `${exports({
                ANTHROPIC_BASE_URL: root.href.slice(0, -1),
                ANTHROPIC_AUTH_TOKEN: key,
                ANTHROPIC_MODEL: model,
                ANTHROPIC_DEFAULT_HAIKU_MODEL: model,
                CLAUDE_CODE_MAX_CONTEXT_TOKENS: context,
            })}\nclaude`]],
        },
        {
            name: "Codex CLI",
            about: "Uses the Responses API. Put the first three lines above any table in the file.",
            warning: tooSmall(16384, "Its first prompt alone is about 9,400 tokens."),
            blocks: [
                ["~/.codex/config.toml", [
                    `model = ${json(model)}`, 'model_provider = "moraine"', `model_context_window = ${context}`, "",
                    "[model_providers.moraine]", 'name = "Moraine"', `base_url = ${json(api)}`,
                    'wire_api = "responses"', ...(locked ? ['env_key = "MORAINE_API_KEY"'] : []),
                ].join("\n")],
                ["Terminal", locked ? `${exports({ MORAINE_API_KEY: key })}\ncodex` : "codex"],
            ],
        },
        {
            name: "OpenCode",
            about: "Uses Chat Completions. The file can also be opencode.json in a project's folder.",
            blocks: [["~/.config/opencode/opencode.json", json(opencode)]],
        },
        {
            name: "Open WebUI",
            about: "Add an OpenAI connection in its admin settings, or set these before its first start. A direct " +
                "connection, which the browser makes, needs Open WebUI's address in Moraine's --cors-origins.",
            blocks: [
                ["On the same machine", exports({ OPENAI_API_BASE_URL: api, OPENAI_API_KEY: key })],
                ["In Docker: the server must listen beyond loopback, with a key", [
                    "docker run -p 3000:8080 --add-host host.docker.internal:host-gateway",
                    `-e OPENAI_API_BASE_URL=${shell(fromDocker)}`, `-e OPENAI_API_KEY=${shell(key)}`,
                    "ghcr.io/open-webui/open-webui:main",
                ].join(" \\\n  ")],
            ],
        },
        {
            name: "Cursor",
            about: "Cursor calls from its own servers, so it needs an HTTPS tunnel to this one. Name the tunnel's " +
                "host in --allowed-hosts, then fill in these under Settings, Models.",
            warning: !locked && "A tunnel opens the server to the internet. Start it with --api-key first.",
            blocks: [
                ["Override OpenAI Base URL", root.protocol === "https:" ? api : "https://YOUR_TUNNEL/v1"],
                ["OpenAI API Key", key],
                ["Custom model", model],
            ],
        },
        {
            name: "Hermes",
            about: "Uses Chat Completions.",
            warning: tooSmall(64000, "Hermes refuses a context below 64,000 tokens."),
            blocks: [["~/.hermes/config.yaml", [
                "model:", "provider: custom", `default: ${json(model)}`, `base_url: ${json(api)}`,
                `api_key: ${json(key)}`, `context_length: ${context}`,
            ].join("\n  ")]],
        },
        {
            name: "Your own code",
            about: "Any OpenAI or Anthropic SDK works. Every model name is served.",
            blocks: [
                ["Python", [
                    "from openai import OpenAI", "", `client = OpenAI(base_url=${json(api)}, api_key=${json(key)})`,
                    "reply = client.chat.completions.create(",
                    `    model=${json(model)}, messages=[{"role": "user", "content": "Hello!"}]`, ")",
                    "print(reply.choices[0].message.content)",
                ].join("\n")],
                ["Terminal", [
                    `curl ${shell(`${api}/chat/completions`)}`,
                    ...(locked ? [`-H ${shell(`Authorization: Bearer ${key}`)}`] : []),
                    "-H 'Content-Type: application/json'", `-d ${shell(JSON.stringify(hello))}`,
                ].join(" \\\n  ")],
            ],
        },
    ];
}
