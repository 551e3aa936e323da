// What to paste into each client.
import { exports, script, shell } from "./agents.js";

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

/**
 * Also a string of Python.
 * @param {unknown} value
 */
function json(value) {
    return JSON.stringify(value, null, 2);
}

/** @param {string} name @param {import("./agents.js").Agent} agent @param {ServerInfo} info @returns {Client} */
function agentClient(name, agent, info) {
    const { root, context, key, locked } = info;
    const [needed, has] = [agent.min_context, context].map((tokens) => tokens.toLocaleString("en"));
    const port = root.protocol === "http:" && root.port !== "8080" ? ` --port ${root.port || 80}` : "";
    const launch = `${locked ? `${exports({ MORAINE_API_KEY: key })}\n` : ""}moraine launch ${name}${port}`;
    return {
        name: agent.title,
        about: `Uses the ${agent.api} API. ${agent.about}`,
        warning: context < agent.min_context &&
            `It needs a context of ${needed} tokens, as ${agent.why}. This server has ${has}: raise --max-context.`,
        blocks: [["On the server's PC", launch], ["Or by hand, anywhere", script(name, agent, info, "/YOUR_FOLDER")]],
    };
}

/** @param {ServerInfo} info @param {Record<string, import("./agents.js").Agent>} agents @returns {Client[]} */
export function clients(info, agents) {
    const { root, model, key, locked } = info;
    const api = `${root}v1`;
    const fromDocker = api.replace(/\/\/(localhost|127\.0\.0\.1|\[::1\])/, "//host.docker.internal");
    const hello = { model, messages: [{ role: "user", content: "Hello!" }] };
    return [
        ...Object.entries(agents).map(([name, agent]) => agentClient(name, agent, info)),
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
